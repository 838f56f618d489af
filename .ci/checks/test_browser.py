"""Cross-origin requests from a page in Chromium."""

import shutil
import unittest

from harness import (
    DRIVERS_DIRECTORY,
    NODE,
    PYTHON,
    Gateway,
    JsonLinesProcess,
    ToolResult,
    find_free_port,
    run_server,
)

BLOCKED = {"error": "Failed to fetch"}


class BrowserTest(unittest.TestCase):
    def setUp(self):
        self.gateway = self.enterContext(Gateway())
        port = find_free_port()
        argv = [PYTHON, "-m", "http.server", "-b", "127.0.0.1", "-d", self.gateway.root, port]
        self.enterContext(run_server(argv, port))
        self.origin = f"http://chat.test:{port}"
        argv = [NODE, DRIVERS_DIRECTORY / "browser.mjs", shutil.which("chromium"), self.origin]
        self.page = self.enterContext(JsonLinesProcess(argv))
        pairing = self.gateway.run_cli("pair", "--client", "sullyos").stdout
        self.url, self.token = pairing.splitlines()[:2]

    def send_request(self, method, **params):
        request = {"url": self.url, "token": self.token, "method": method, "params": params}
        return self.page.exchange_message(request)

    def start_session(self):
        self.gateway.run_cli("allow", self.origin)
        response = self.send_request("initialize", protocolVersion="2024-11-05")
        self.assertEqual(response["status"], 200)

    def test_doctor_reports_blocked_origin(self):
        self.assertEqual(self.send_request("initialize"), BLOCKED)
        self.assertIn(f"allow {self.origin}", self.gateway.run_cli("doctor").stdout)

    def test_allowed_origin_requires_token(self):
        self.gateway.run_cli("allow", self.origin)
        self.token = "wrong"
        self.assertEqual(self.send_request("initialize")["status"], 401)

    def test_allowed_origin_lists_tools(self):
        self.start_session()
        tools = self.send_request("tools/list")["body"]["result"]["tools"]
        self.assertIn("fs_read", [tool["name"] for tool in tools])

    def test_session_survives_restart(self):
        self.start_session()
        self.gateway.run_cli("restart")
        response = self.send_request("tools/call", name="echo_safe", arguments={"text": "안녕"})
        self.assertEqual(ToolResult(response["body"]["result"]).text, "안녕")
