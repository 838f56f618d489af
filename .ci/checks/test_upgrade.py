"""Opens the homes that released versions wrote.

Each file in .ci/homes holds a session id and every file of a home. In that home the release ran a
job and an upstream, overwrote note.txt, deleted old.txt and moved a.log. Version 0.2.0 also stored
a timed grant and the client `notes`.
"""

import json
import unittest

from harness import CI_DIRECTORY, Gateway, HttpClient


class FirstReleaseTest(unittest.TestCase):
    version = "0.1.0"

    def setUp(self):
        self.gateway = gateway = self.enterContext(Gateway(start=False))
        self.stored = json.loads((CI_DIRECTORY / f"homes/{self.version}.json").read_text())
        for name, text in self.stored["files"].items():
            (gateway.home / name).parent.mkdir(parents=True, exist_ok=True)
            (gateway.home / name).write_text(text.replace("@HOME@", str(gateway.home)))
        self.stored_config = gateway.read_config()
        gateway.start_daemon()
        self.client = HttpClient(gateway.port, self.stored_config["mcpToken"])
        self.client.headers["Mcp-Session-Id"] = self.stored["session"]

    def test_config_edit_preserves_values(self):
        self.gateway.run_cli("allow", "sms")
        self.gateway.run_cli("deny", "sms")
        config = self.gateway.read_config()
        self.assertEqual({key: config[key] for key in self.stored_config}, self.stored_config)

    def test_doctor_finds_no_fault(self):
        self.assertTrue(json.loads(self.gateway.run_cli("doctor", "--json").stdout)["healthy"])

    def test_job_output_readable(self):
        job = json.loads(self.client.call_tool("job_status").payload)["job"]
        self.assertIn("stored output", self.client.call_tool("job_output", job=job).payload)

    def test_logs_readable(self):
        self.assertRegex(self.gateway.run_cli("logs").stdout, r"fs_delete.*old\.txt")

    def test_profile_runs(self):
        self.assertEqual(self.client.call_tool("profile_greet").payload, "hello\n")

    def test_upstream_keeps_files(self):
        self.assertEqual(self.client.call_tool("memory__recall").text, "xx")

    def test_trash_readable(self):
        result = self.client.call_tool("fs_find", path=".trash", text="deleted")
        self.assertIn("old.txt:1:deleted", result.payload)

    def test_trash_can_be_emptied(self):
        self.gateway.run_cli("trash", "--empty")
        self.assertEqual(list(self.gateway.root.rglob("old.txt")), [])


class SecondReleaseTest(FirstReleaseTest):
    version = "0.2.0"

    def test_named_client_keeps_scopes(self):
        client = HttpClient(self.gateway.port, self.stored_config["clients"]["notes"]["token"])
        self.assertEqual(client.list_tools().keys() & {"fs_write", "shell_exec"}, {"fs_write"})

    def test_timed_grant_stays_timed(self):
        status = json.loads(self.gateway.run_cli("status", "--json").stdout)
        self.assertEqual(list(status["secondsLeft"]), ["contacts"])

    def test_changes_undone(self):
        for _ in range(3):
            self.gateway.run_cli("undo", "last")
        contents = {path.name: path.read_text() for path in self.gateway.root.glob("[!.]*")}
        self.assertEqual(contents, {"note.txt": "first\n", "old.txt": "deleted\n", "a.log": "a\n"})
