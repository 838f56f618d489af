"""Tool paths, MCP clients and a gateway fixture, shared by the checks and the benchmark."""

import contextlib
import http.client
import itertools
import json
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from test_sully_mcp import STATELESS_VERSION as STATELESS_VERSION
from test_sully_mcp import GatewayDriver, ToolResult, build_stateless_request, wait_until

CI_DIRECTORY = Path(__file__).resolve().parent
PROJECT_DIRECTORY = CI_DIRECTORY.parent
DRIVERS_DIRECTORY = CI_DIRECTORY / "drivers"
TOOLS_DIRECTORY = CI_DIRECTORY / "tools"
STDLIB_DIRECTORY = next(TOOLS_DIRECTORY.glob("latest/lib/python3.*/os.py")).parent.resolve()
PYTHON = str(TOOLS_DIRECTORY / "latest/bin/python3")
NODE = str(TOOLS_DIRECTORY / "latest/bin/node")
SDK1_PYTHON = str(TOOLS_DIRECTORY / "sdk1/bin/python")
SDK2_PYTHON = str(TOOLS_DIRECTORY / "sdk2/bin/python")
MAGICK = str(TOOLS_DIRECTORY / "magick/bin/magick")

SESSION_VERSION = "2025-11-25"
INITIALIZE_PARAMS = {
    "protocolVersion": SESSION_VERSION,
    "capabilities": {},
    "clientInfo": {"name": "check", "version": "1"},
}
INITIALIZED_NOTIFICATION = {"jsonrpc": "2.0", "method": "notifications/initialized"}


def build_npm_command(name, *args):
    return [NODE, str(CI_DIRECTORY / "node_modules/.bin" / name), *map(str, args)]


def build_stdio_entry(argv):
    """Return the `mcpServers` entry that runs `argv`."""
    command, *args = map(str, argv)
    return {"command": command, "args": args}


def build_mcp_url(port):
    return f"http://127.0.0.1:{port}/mcp"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def run_server(argv, port):
    """Yield the server's process once it listens on `port`, and terminate it on exit."""
    with subprocess.Popen([*map(str, argv)], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: is_listening(port), 30)
            yield process
        finally:
            process.terminate()


class JsonLinesProcess(subprocess.Popen):
    """A child process that reads and writes one JSON value per line, and exits at EOF."""

    def __init__(self, argv, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__([*map(str, argv)], **pipes, **options)

    def write_message(self, message):
        self.stdin.write(json.dumps(message).encode() + b"\n")
        self.stdin.flush()

    def read_line(self):
        line = self.stdout.readline()
        assert line, f"{self.args[:2]} closed its stdout"
        return line

    def exchange_message(self, message):
        self.write_message(message)
        return json.loads(self.read_line())


class McpClient:
    """Subclasses implement `send_request(method, params)`, which returns the JSON-RPC result."""

    def call_tool_raw(self, tool, /, **arguments):
        """Return the JSON result of a call that must succeed."""
        result = self.send_request("tools/call", {"name": tool, "arguments": arguments})
        assert not result.get("isError"), result
        return result

    def call_tool(self, tool, /, **arguments):
        return ToolResult(self.call_tool_raw(tool, **arguments))

    def read_pages(self, tool, /, **arguments):
        """Follow `next_offset` until `eof`, and return the payloads."""
        pages = [self.call_tool(tool, offset=0, **arguments)]
        while not pages[-1].metadata["eof"]:
            offset = pages[-1].metadata["next_offset"]
            pages.append(self.call_tool(tool, offset=offset, **arguments))
        return [page.payload for page in pages]

    def list_tools(self):
        return {tool["name"]: tool for tool in self.send_request("tools/list", {})["tools"]}


class HttpClient(McpClient):
    """Uses one persistent connection. `elapsed_seconds` is the last round-trip time."""

    def __init__(self, port, token, stateless=False):
        self.connection = http.client.HTTPConnection("127.0.0.1", port)
        self.stateless = stateless
        self.request_ids = itertools.count(1)
        self.headers = {
            "Authorization": f"Bearer {token}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": SESSION_VERSION,
        }
        if not stateless:
            self.send_request("initialize", INITIALIZE_PARAMS)
            self.post_message(INITIALIZED_NOTIFICATION, self.headers)

    def build_request(self, method, params, request_id):
        """Return the JSON-RPC message and its HTTP headers."""
        if self.stateless:
            message, headers = build_stateless_request(method, params, request_id)
            return message, self.headers | headers
        message = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
        return message, dict(self.headers)

    def post_message(self, message, headers, path="/mcp"):
        start_time = time.perf_counter()
        self.connection.request("POST", path, json.dumps(message).encode(), headers)
        response = self.connection.getresponse()
        body = response.read()
        self.elapsed_seconds = time.perf_counter() - start_time
        if "Mcp-Session-Id" in response.headers:
            self.headers["Mcp-Session-Id"] = response.headers["Mcp-Session-Id"]
        if "event-stream" in response.headers.get("Content-Type", ""):
            body = body.rpartition(b"data: ")[2]
        return json.loads(body) if body.startswith(b"{") else None

    def send_request(self, method, params):
        response = self.post_message(*self.build_request(method, params, next(self.request_ids)))
        assert "result" in response, response
        return response["result"]


class StdioClient(McpClient, JsonLinesProcess):
    """Runs a stdio server. `elapsed_seconds` is the last round-trip time."""

    def __init__(self, argv, env=None, initialize=True):
        super().__init__(argv, env=env, stderr=subprocess.DEVNULL)
        if initialize:
            self.send_request("initialize", INITIALIZE_PARAMS)
            self.write_message(INITIALIZED_NOTIFICATION)

    def exchange_message(self, message):
        """Return the response to `message`, skipping notifications."""
        start_time = time.perf_counter()
        self.write_message(message)
        while True:
            line = self.read_line()
            self.elapsed_seconds = time.perf_counter() - start_time
            response = json.loads(line)
            if "method" not in response:
                return response

    def send_request(self, method, params):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return self.exchange_message(message)["result"]


class SdkClient(McpClient, JsonLinesProcess):
    """Runs an official client. drivers/python_client.py documents the protocol."""

    def __init__(self, driver_argv, server_entry, *flags):
        super().__init__([*driver_argv, json.dumps(server_entry), *flags])
        handshake = json.loads(self.read_line())
        self.protocol_version = handshake.get("version")  # the 1.x Node SDK has none on stdio
        self.initial_tools = handshake["tools"]

    def send_request(self, method, params):
        return self.exchange_message({"method": method, "params": params})

    def wait_until_listed(self, kind, name):
        """Wait until a list_changed notification makes the client list `name` under `kind`."""
        wait_until(lambda: name in self.send_request("wait_for_change", {"list": kind})["names"])


class Gateway(GatewayDriver):
    """A copied or installed gateway with a fixed port, `magick` and the host's programs on PATH."""

    def __init__(self, *grants, installed=False, start=True):
        super().__init__(PYTHON, as_script=True, path=f"{Path(PYTHON).parent}:/usr/bin:/bin")
        (self.bin_directory / "magick").symlink_to(MAGICK)
        if installed:
            self.run_program(["sh", PROJECT_DIRECTORY / "install-local.sh"])
            self.command = [f"{self.env['PREFIX']}/bin/sully-mcp"]
        else:
            self.command = [PYTHON, str(self.home / "sully_mcp.py")]
        self.port = find_free_port()
        self.run_cli("setup", "--port", self.port)
        self.token = self.read_config()["mcpToken"]
        if grants:
            self.run_cli("allow", *grants)
        if start:
            self.start_daemon()

    def start_daemon(self):
        self.attach_daemon(self.run_cli("start").stdout)

    def get_server_entry(self, stdio=False):
        """Return the `mcpServers` entry that `pair` prints."""
        pairing = self.run_cli("pair", "--client", "stdio" if stdio else "json").stdout
        entry = json.loads(pairing)["mcpServers"]["sully"]
        if stdio:
            entry["env"] = {name: self.env[name] for name in ("HOME", "PATH", "PREFIX")}
        return entry

    def connect_http(self, stateless=False):
        return HttpClient(self.port, self.token, stateless)

    def connect_stdio(self, initialize=True):
        return StdioClient([*self.command, "stdio"], self.env, initialize)

    def add_stub(self, name, output=None, script=""):
        """Add a command that records its arguments, runs `script` and prints `output` as JSON.

        Call this before the gateway starts.
        """
        path = self.bin_directory / name
        lines = ["#!/bin/sh", 'echo "$*" >>"$0.calls"', script]
        if output is not None:
            text = json.dumps(output, indent=2, ensure_ascii=False)
            lines.append(f"printf '%s\\n' {shlex.quote(text)}")
        path.write_text("\n".join(lines) + "\n")
        path.chmod(0o755)
        return path

    def pop_stub_calls(self, name):
        """Return and clear the recorded arguments of a stub, which must have run."""
        log = self.bin_directory / f"{name}.calls"
        calls = log.read_text().splitlines()
        log.unlink()
        return calls
