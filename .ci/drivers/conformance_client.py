"""The client under test in the suite's client scenarios: a gateway whose upstream is the suite.

Requests enter through the `stdio` command, which has no HTTP headers, so the gateway itself must
mirror arguments into headers.
"""

import json
import os
import sys

from harness import Gateway, build_stateless_request

CAPABILITIES = {"elicitation": {}, "sampling": {}, "roots": {}}
META = {"io.modelcontextprotocol/clientCapabilities": CAPABILITIES}
SAMPLE_VALUES = {"string": "a", "number": 2, "integer": 2, "boolean": True}
ACCEPT_RESPONSE = {"action": "accept", "content": {"confirmed": True}}


def import_suite_server(gateway, url):
    """Add the upstream with all of its tools allowed, and return their names."""
    entry = {"url": url.replace("localhost", "127.0.0.1"), "prefix": "", "resources": True}
    gateway.call_admin("upstreams.import", servers={"suite": entry})
    [status] = gateway.call_admin("upstreams.list")["upstreams"]
    names = [*status["tools"], *status["heldBack"]]
    gateway.call_admin("upstreams.update", id="suite", allowedTools=names)
    return gateway.call_admin("upstreams.list")["upstreams"][0]["tools"]


def build_tool_calls(tools):
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    if "toolCalls" in context:
        return context["toolCalls"]

    calls = []
    for tool in tools:
        properties = tool["inputSchema"].get("properties", {})
        arguments = {key: SAMPLE_VALUES.get(value.get("type")) for key, value in properties.items()}
        if "schema" in properties:  # this tool expects the first tool's schema as we received it
            arguments["schema"] = tools[0]["inputSchema"]
        calls.append({"name": tool["name"], "arguments": arguments})
    return calls


def send_request(client, method, params):
    """Return the result, or {} on an error. The suite decides whether an error is a failure."""
    message, _ = build_stateless_request(method, params, 1, **META)
    return client.exchange_message(message).get("result", {})


def call_until_complete(client, params):
    result = send_request(client, "tools/call", params)
    while result.get("resultType") == "input_required":
        continuation = {"inputResponses": dict.fromkeys(result["inputRequests"], ACCEPT_RESPONSE)}
        if "requestState" in result:
            continuation["requestState"] = result["requestState"]
        result = send_request(client, "tools/call", params | continuation)


def main():
    with Gateway() as gateway, gateway.connect_stdio(initialize=False) as client:
        upstream_names = import_suite_server(gateway, sys.argv[-1])
        tools = send_request(client, "tools/list", {})["tools"]
        for params in build_tool_calls([tool for tool in tools if tool["name"] in upstream_names]):
            call_until_complete(client, params)
        for prompt in send_request(client, "prompts/list", {})["prompts"]:
            send_request(client, "prompts/get", {"name": prompt["name"]})
        for resource in send_request(client, "resources/list", {})["resources"]:
            send_request(client, "resources/read", {"uri": resource["uri"]})


main()
