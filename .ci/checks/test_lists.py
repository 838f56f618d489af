"""Upstream resources, prompts and list_changed notifications, through the official clients."""

import base64
import gzip

from harness import build_mcp_url, build_npm_command, build_stdio_entry
from sdk_clients import SdkClientTestCase, run_fixture_server

# The 1.x SDKs do not support the drivers' `watch` flag.
SDK2_CLIENTS = ["python 2 stateless", "python 2 session", "node 2 stateless", "node 2 session"]
INITIAL_TOOLS = ["get-resource-links", "gzip-file-as-resource"]


class EverythingServerTest(SdkClientTestCase):
    stdio = False

    def setUp(self):
        super().setUp()
        entry = build_stdio_entry(build_npm_command("mcp-server-everything"))
        entry |= {"resources": True, "allowedTools": INITIAL_TOOLS}
        self.gateway.call_admin("upstreams.import", mcpServers={"all": entry})

    def test_resource_link_is_readable(self):
        for name in SDK2_CLIENTS:
            with self.connect_client(name, stdio=self.stdio) as client:
                link = client.call_tool("all__get-resource-links", count=2).content[-1]
                self.assertEqual(link["type"], "resource_link")
                [content] = client.send_request("resources/read", {"uri": link["uri"]})["contents"]
                self.assertEqual(content["uri"], link["uri"])
                self.assertIn("Resource 2", content["text"])

    def test_prompt_receives_arguments(self):
        params = {"name": "all__args-prompt", "arguments": {"city": "서울"}}
        for name in SDK2_CLIENTS:
            with self.connect_client(name, stdio=self.stdio) as client:
                prompt = client.send_request("prompts/get", params)
                self.assertIn("서울", prompt["messages"][0]["content"]["text"])

    def test_allowing_tool_notifies_client(self):
        for name in SDK2_CLIENTS:
            self.gateway.call_admin("upstreams.update", id="all", allowedTools=INITIAL_TOOLS)
            with self.connect_client(name, "watch", stdio=self.stdio) as client:
                self.assertNotIn("all__echo", client.initial_tools)
                self.gateway.call_admin("upstreams.update", id="all", allowedTools=["echo"])
                client.wait_until_listed("tools", "all__echo")
                self.assertEqual(client.call_tool("all__echo", message="hi").text, "Echo: hi")

    def test_new_resource_is_readable_before_listing(self):
        for index, name in enumerate(SDK2_CLIENTS):
            with self.connect_client(name, "watch", stdio=self.stdio) as client:
                arguments = {"name": f"note-{index}.gz", "data": "data:,hello"}
                [link] = client.call_tool_raw("all__gzip-file-as-resource", **arguments)["content"]
                [content] = client.send_request("resources/read", {"uri": link["uri"]})["contents"]
                self.assertEqual(gzip.decompress(base64.b64decode(content["blob"])), b"hello")
                client.wait_until_listed("resources", arguments["name"])


class StdioEverythingServerTest(EverythingServerTest):
    stdio = True


class StatelessUpstreamTest(SdkClientTestCase):
    server_flags = ()

    def setUp(self):
        super().setUp()
        port = self.enterContext(run_fixture_server(*self.server_flags))
        entry = {"url": build_mcp_url(port), "resources": True}
        self.gateway.call_admin("upstreams.import", mcpServers={"web": entry})

    def test_new_tool_notifies_client(self):
        for name in SDK2_CLIENTS:
            with self.connect_client(name, "watch") as client:
                tool = client.call_tool("web__test_trigger_tool_change").text
                client.wait_until_listed("tools", f"web__{tool}")
                self.assertEqual(client.call_tool(f"web__{tool}").text, tool)

    def test_new_prompt_notifies_client(self):
        for name in SDK2_CLIENTS:
            with self.connect_client(name, "watch") as client:
                prompt = client.call_tool("web__test_trigger_prompt_change").text
                client.wait_until_listed("prompts", f"web__{prompt}")
                result = client.send_request("prompts/get", {"name": f"web__{prompt}"})
                self.assertIn(prompt, result["messages"][0]["content"]["text"])


class SessionUpstreamTest(StatelessUpstreamTest):
    server_flags = ("session",)
