"""Tool calls from the official clients, in each protocol version that they support."""

import shutil
import subprocess
from datetime import datetime

from harness import (
    PROJECT_DIRECTORY,
    PYTHON,
    STDLIB_DIRECTORY,
    TOOLS_DIRECTORY,
    build_mcp_url,
    build_npm_command,
    build_stdio_entry,
)
from sdk_clients import CLIENT_COMMANDS, SdkClientTestCase, run_fixture_server

JOB_CLIENTS = ["python 2 stateless", "node 1 session"]


class SourceTreeTest(SdkClientTestCase):
    def setUp(self):
        super().setUp()
        self.tree = self.gateway.root / "lib"
        ignore = shutil.ignore_patterns("__pycache__", "site-packages")
        shutil.copytree(STDLIB_DIRECTORY, self.tree, ignore=ignore)

    def assert_search_matches_grep(self, client, text, *grep_options):
        argv = ["grep", "-rnF", "--include=*.py", *grep_options, text, "lib"]
        expected = subprocess.check_output(argv, cwd=self.gateway.root, text=True)
        pages = client.read_pages("fs_find", name="*.py", text=text, limit=20)
        self.assertCountEqual("\n".join(pages).split("\n"), expected.splitlines())

    def test_search_matches_grep(self):
        for name in CLIENT_COMMANDS:
            with self.connect_client(name) as client:
                self.assert_search_matches_grep(client, "simplenamespace", "--ignore-case")
                self.assert_search_matches_grep(client, "Deprecated")

    def test_found_file_is_read_exactly(self):
        expected = (self.tree / "_pydecimal.py").read_bytes()
        for name in CLIENT_COMMANDS:
            with self.connect_client(name) as client:
                path = client.call_tool("fs_find", name="_PYDECIMAL.py").payload.split(" ", 3)[3]
                pages = client.read_pages("fs_read", path=path)
                self.assertEqual("".join(pages).encode(), expected)

    def test_edit_changes_only_match(self):
        file = self.tree / "_pydecimal.py"
        old = "\nclass Decimal(object):\n"
        for name in CLIENT_COMMANDS:
            with self.connect_client(name) as client:
                new = f"\n# {name} 한글{old}"
                expected = file.read_bytes().replace(old.encode(), new.encode())
                client.call_tool("fs_edit", path="lib/_pydecimal.py", old=old, new=new)
                self.assertEqual(file.read_bytes(), expected)

    def test_listing_matches_stat(self):
        expected_names = sorted(path.name for path in self.tree.iterdir())
        for name in CLIENT_COMMANDS:
            with self.connect_client(name) as client:
                listing = "\n".join(client.read_pages("fs_list", path="lib", limit=50))
                rows = [line.split(" ", 3)[1:] for line in listing.split("\n")]
                self.assertEqual([row[-1] for row in rows], expected_names)
                for path in self.tree.glob("*.py"):
                    status = path.stat()
                    mtime = datetime.fromtimestamp(status.st_mtime)
                    self.assertIn([str(status.st_size), f"{mtime:%Y-%m-%dT%H:%M}", path.name], rows)


class ClientTest(SdkClientTestCase):
    def test_undo_reverts_bulk_move(self):
        downloads = self.gateway.root / "downloads"
        downloads.mkdir()
        for file_name in ("a.pdf", "b.jpg"):
            (downloads / file_name).write_text(file_name)
        arguments = {"source": "downloads", "destination": "downloads", "pattern": "*"}
        for name in CLIENT_COMMANDS:
            with self.connect_client(name) as client:
                result = client.call_tool("fs_move", rename="{ext}/{name}", **arguments)
                self.assertEqual((downloads / "pdf/a.pdf").read_text(), "a.pdf")
                client.call_tool("fs_undo", change=result.metadata["change"])
                contents = {path.name: path.read_text() for path in downloads.iterdir()}
                self.assertEqual(contents, {"a.pdf": "a.pdf", "b.jpg": "b.jpg"})

    def test_interactive_python_job(self):
        for name in JOB_CLIENTS:
            with self.connect_client(name) as client:
                result = client.call_tool("shell_exec", command=f"{PYTHON} -i -q", interactive=True)
                self.assertEqual(result.payload, ">>> ")
                job = result.metadata["job"]
                result = client.call_tool("job_input", job=job, text="6 * 7\n")
                self.assertEqual(result.payload, "42\n>>> ")
                client.call_tool("job_input", job=job, text="exit()\n")
                result = client.call_tool("job_output", job=job, wait=20)
                self.assertEqual(result.metadata["exit_code"], 0)

    def test_running_job_output_is_paged(self):
        for file_name in ("sully_mcp.py", "test_sully_mcp.py"):
            shutil.copy(PROJECT_DIRECTORY / file_name, self.gateway.root)
        command = f"{PYTHON} -m unittest -v test_sully_mcp.ProtocolTest"
        for name in JOB_CLIENTS:
            with self.connect_client(name) as client:
                job = client.call_tool("shell_exec", command=command, wait=0).metadata["job"]
                pages = client.read_pages("job_output", job=job, limit=200, wait=30)
                self.assertRegex("".join(pages), r"(?s)\.\.\. ok\n.*\nOK\n$")

    def test_stdio_command_starts_gateway(self):
        for name in CLIENT_COMMANDS:
            self.gateway.run_cli("stop")
            with self.connect_client(name, stdio=True) as client:
                self.assertEqual(client.call_tool("echo_safe", text="a\nb 🙂").text, "a\nb 🙂")

    def test_inspector_calls_tool(self):
        argv = build_npm_command("mcp-inspector", "--cli", self.gateway.url, "--transport", "http")
        argv += ["--header", f"Authorization: Bearer {self.gateway.token}"]
        argv += ["--method", "tools/call", "--tool-name", "fs_write"]
        for era in ("legacy", "modern"):
            options = ["--protocol-era", era, "--tool-arg", f"path={era}", "content=written"]
            self.gateway.run_program([*argv, *options])
            self.assertEqual((self.gateway.root / era).read_text(), "written")


class UpstreamTest(SdkClientTestCase):
    def test_everything_server(self):
        entry = build_stdio_entry(build_npm_command("mcp-server-everything"))
        entry["allowedTools"] = "*"
        self.gateway.call_admin("upstreams.import", mcpServers={"all": entry})
        for name in CLIENT_COMMANDS:
            with self.connect_client(name) as client:
                self.assertEqual(client.call_tool("all__echo", message="hi").text, "Echo: hi")
                weather = client.call_tool_raw("all__get-structured-content", location="Chicago")
                self.assertIn("temperature", weather["structuredContent"])
                tool = "all__trigger-long-running-operation"
                operation = client.call_tool_raw(tool, duration=0.3, steps=3)
                self.assertEqual(operation["progress"][:2], [1, 2])

    def test_filesystem_server(self):
        # Outside the roots, so that the entry does not require trustRoots.
        note = self.gateway.home / "upstream-data/note"
        note.parent.mkdir()
        note.write_text("안녕")
        entry = build_stdio_entry(build_npm_command("mcp-server-filesystem", note.parent))
        self.gateway.call_admin("upstreams.import", mcpServers={"files": entry})
        for name in CLIENT_COMMANDS:
            with self.connect_client(name) as client:
                result = client.call_tool("files__read_text_file", path=str(note))
                self.assertEqual(result.text, "안녕")
                self.assertNotIn("files__write_file", client.initial_tools)

    def test_time_server(self):
        entry = build_stdio_entry([TOOLS_DIRECTORY / "sdk2/bin/mcp-server-time"])
        self.gateway.call_admin("upstreams.import", mcpServers={"time": entry})
        for name in CLIENT_COMMANDS:
            with self.connect_client(name) as client:
                result = client.call_tool_raw("time__get_current_time", timezone="Asia/Seoul")
                self.assertIn("+09:00", result["content"][0]["text"])

    def test_stateless_http_server(self):
        self.assert_fixture_is_relayed()

    def test_session_http_server(self):
        self.assert_fixture_is_relayed("session")

    def assert_fixture_is_relayed(self, *server_flags):
        port = self.enterContext(run_fixture_server(*server_flags))
        self.gateway.call_admin(
            "upstreams.import", mcpServers={"web": {"url": build_mcp_url(port)}}
        )
        expected_types = ["text", "image", "audio", "resource", "resource_link"]
        for name in CLIENT_COMMANDS:
            with self.connect_client(name) as client:
                self.assertLessEqual(max(map(len, client.initial_tools)), 52)
                blocks = client.call_tool("web__test_every_block").content
                self.assertEqual([block["type"] for block in blocks], expected_types)
                client.call_tool("web__test_mirrored_header", region="서울")
                operation = client.call_tool_raw("web__test_tool_with_progress")
                self.assertEqual(operation["progress"], [0, 50, 100])
