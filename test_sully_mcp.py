"""Tests for sully_mcp.py. Run them with `python -m unittest`.

Most tests drive an unmodified copy of the module in a temporary HOME, through real sockets and
processes. PATH is replaced, so on a phone they run no real Termux command. They mostly wait, so
they run in parallel. `SULLY_SOAK=1` multiplies the iterations of PropertyTest and EnduranceTest.
"""

import ast
import base64
import collections
import concurrent.futures
import contextlib
import datetime
import fcntl
import functools
import hashlib
import http.client
import http.server
import importlib.util
import inspect
import io
import ipaddress
import itertools
import json
import marshal
import os
import random
import re
import resource
import secrets
import shlex
import shutil
import signal
import socket
import ssl
import struct
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import unicodedata
import unittest
import urllib.parse
import zipfile
from pathlib import Path
from unittest import mock

import sully_mcp

# ==== Harness =====================================================================================

PROJECT_DIRECTORY = Path(__file__).resolve().parent
SOURCE = (PROJECT_DIRECTORY / "sully_mcp.py").read_bytes()
SOAK = bool(os.environ.get("SULLY_SOAK"))
MIB = 1024 * 1024
WORKER_COUNT = 5
STATELESS_VERSION = "2026-07-28"
META_PREFIX = "io.modelcontextprotocol/"
PROGRAMS = """bash sh id cat sleep env timeout setsid yes head true seq printf touch grep sed wc
    tail mkdir mv rm ln cp chmod dirname basename readlink sha256sum sort tar gzip curl mktemp
    cut"""
SPECIAL_TEXT = "-n back\\slash \\c 'single' \"double\" $(touch x) `y`\n둘째 줄 🙂\n"

LAUNCHER = """
import errno, os, signal, subprocess, sys, threading, time
sys.path.append(sys.argv.pop(1))
import sully_mcp
{attribute_reads}
{patch}
sys.exit(sully_mcp.main())
"""

FAKE_COMMAND = """
import json, os, pathlib, subprocess, sys, time
directory, name = pathlib.Path(sys.argv[0]).parent.parent, os.path.basename(sys.argv[0])
entry = {"command": name, "args": sys.argv[1:], "stdin": sys.stdin.buffer.read().decode()}
with open(directory / "calls", "a") as log:
    print(json.dumps(entry | {"time": time.time()}), file=log)
if (delay := directory / f"{name}.delay").exists() and sys.argv[1:] != ["-c"]:
    subprocess.run([sys.executable, "-c", f"import time; time.sleep({delay.read_text()})"])
if (photo := directory / f"{name}.photo").exists():
    pathlib.Path(sys.argv[-1]).write_bytes(photo.read_bytes())
if (reply := directory / f"{name}.reply").exists():
    sys.stdout.buffer.write(reply.read_bytes())
"""

FAKE_UPSTREAM = r"""
import json, os, sys, threading, time
quirks, lock = sys.argv[2:], threading.Lock()
def send_message(message):
    with lock:
        text = message if isinstance(message, str) else json.dumps({"jsonrpc": "2.0", **message})
        print(text, flush=True)
def build_tool(name, **extra):
    hints = {"readOnlyHint": True}
    return {"name": name, "inputSchema": {"type": "object"}, "annotations": hints, **extra}
tools = [build_tool("do"), build_tool("adds", annotations={"destructiveHint": False})]
tools += [build_tool("wipe", annotations={})]
if "edge_cases" in quirks:
    header_property = {"type": "string", "x-mcp-header": "Region"}
    region = {"type": "object", "properties": {"region": header_property}}
    tools += [build_tool(x) for x in ("a.b", "a_b", "날씨", "x" * 80, "x" * 81, "echo_safe")]
    tools += [build_tool("broken", inputSchema=[]), 7, build_tool("mirror", inputSchema=region)]
    invalid_schema = {"type": "object", "properties": {"a": "string"}}
    tools += [build_tool("bad_property", inputSchema=invalid_schema)]
    dangling_schema = {"type": "object", "$ref": "#/$defs/no"}
    tools += [build_tool("nulls", title=None, outputSchema=dangling_schema)]
    tools += [build_tool("bad_mirror", inputSchema={"type": "object", "x-mcp-header": "A b"})]
    variants = [{"properties": {"k": {"const": x}, x: {"type": "string"}}} for x in "ab"]
    tools += [build_tool("union", inputSchema={"oneOf": variants})]
    tools += [build_tool("icons", icons=[{"src": 1}])]
    tools += [build_tool("anything", inputSchema={"type": "object", "properties": {"v": True}})]
    optional_integer = {"anyOf": [{"type": "integer", "maximum": float("inf")}, {"type": "null"}]}
    count_schema = {"properties": {"n": optional_integer, "m": {"type": "integer"}}}
    tools += [build_tool("count", inputSchema=count_schema)]
if os.path.exists(tools_file := sys.argv[1] + ".tools"):
    tools = json.load(open(tools_file))
server_info = {"capabilities": {"prompts" if "no_tools" in quirks else "tools": {}}}
name = os.path.basename(sys.argv[1]).partition(".")[0]
if "all_capabilities" in quirks:
    server_info = {"capabilities": dict.fromkeys(["tools", "prompts", "resources"], {})}
    server_info["instructions"] = f"Be kind to {name}."
prompts = [{"name": "greet", "icons": 7}, {"name": "bad", "arguments": [{}]}]
lists = {
    "prompts/list": {"prompts": 7 if "invalid_prompts" in quirks else prompts},
    "resources/list": {"resources": [{"name": "a", "uri": f"{name}://a"}, {"uri": "x://nameless"}]},
    "resources/templates/list": {
        "resourceTemplates": [{"name": "t", "uriTemplate": f"notes://{name}/{{id}}"}]
    },
}
def handle_call(request_id, params):
    arguments = params["arguments"]
    time.sleep(arguments.get("sleep", 0))
    sys.stderr.write("e" * arguments.get("stderr", 0))
    if "exit" in arguments:
        os._exit(arguments["exit"])
    if "add_tool" in arguments:
        tools.append(build_tool(arguments["add_tool"]))
        send_message({"method": "notifications/tools/list_changed"})
    if "request_method" in arguments:
        send_message({"id": request_id, "method": arguments["request_method"]})
    for step in range(arguments.get("steps", 0)):
        progress = {"progressToken": params.get("_meta", {}).get("progressToken"), "progress": step}
        send_message({"method": "notifications/progress", "params": progress})
    if "flood" in arguments:
        progress = {"progressToken": params["_meta"]["progressToken"], "message": "x" * 100_000}
        for step in range(200):
            progress["progress"] = step
            send_message({"method": "notifications/progress", "params": progress})
        return
    if "noise" in arguments:
        print(arguments["noise"].replace("ID", str(request_id)), end="")
    if "chunks" in arguments:
        for chunk in arguments["chunks"]:
            print(chunk.replace("ID", str(request_id)), end="", flush=True)
            time.sleep(arguments["pause"])
        return
    if "invalid_json" in arguments:
        return send_message('{"jsonrpc":"2.0","id":%d,"result":{oops' % request_id)
    text = "x" * arguments.get("size", 0) or json.dumps({"pid": os.getpid(), **params})
    default_reply = {"result": {"content": [{"type": "text", "text": text}]}}
    send_message({**arguments.get("reply", default_reply), "id": request_id})
def log_message(entry):
    with open(sys.argv[1], "a") as log:
        print(json.dumps(entry), file=log)
log_message({"method": "started", "pid": os.getpid(), "cwd": os.getcwd()})
if "crash" in quirks:
    sys.exit("cannot log in with " + os.environ.get("KEY", ""))
if "slow" in quirks:
    time.sleep(float(os.environ["DELAY"]))
send_message("Welcome! This banner is not JSON.")
for line in sys.stdin:
    log_message(message := json.loads(line))
    if "quiet" not in quirks:
        send_message(f"Received: {line.strip()}")
    method, request_id, params = message.get("method"), message.get("id"), message.get("params", {})
    if "unresponsive" in quirks or not method or request_id is None:
        continue
    if method == "server/discover" and "stateless" in quirks:
        result = {"supportedVersions": ["2026-07-28"], **server_info}
        send_message({"id": request_id, "result": result})
    elif method == "server/discover" and "exit_on_probe" in quirks:
        sys.exit(1)
    elif method == "server/discover" and "ignore_probe" in quirks:
        pass
    elif method == "initialize":
        send_message({"id": request_id, "result": {"protocolVersion": "2025-06-18", **server_info}})
    elif method == "tools/list":
        index = len(params["cursor"]) + 1 if "cursor" in params else 0
        extra = {"nextCursor": "x" * index} if index + 1 < len(tools) else {}
        extra = extra or ({"nextCursor": ""} if "endless_cursor" in quirks else {})
        send_message({"id": request_id, "result": {"tools": tools[index : index + 1], **extra}})
    elif method in lists:
        send_message({"id": request_id, "result": lists[method]})
    elif method in ("prompts/get", "resources/read", "completion/complete"):
        echo = [{"from": name, **params}]
        result = {"messages": echo, "completion": {"values": echo}}
        result = {"contents": echo} if "uri" in params else result
        send_message({"id": request_id, "result": result})
    elif method == "tools/call":
        threading.Thread(target=handle_call, args=(request_id, params), daemon=True).start()
    else:
        send_message({"id": request_id, "error": {"code": -32601, "message": "no"}})
"""


def wait_until(condition, timeout=10):
    """Poll `condition` and return its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"The condition was still false after timeout={timeout} s.")
        time.sleep(0.01)
    return value


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def has_exclusive_lock(file):
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def remove_tree(directory):
    """Remove `directory`, including read-only subdirectories."""
    for parent, subdirectories, _ in os.walk(directory):
        for path in (Path(parent, name) for name in subdirectories):
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree(directory)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def map_in_parallel(function, items):
    items = list(items)
    with concurrent.futures.ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def build_stateless_request(method, params=None, request_id=1, **meta):
    """Return the JSON-RPC message and the HTTP headers."""
    required_meta = {
        META_PREFIX + "protocolVersion": STATELESS_VERSION,
        META_PREFIX + "clientCapabilities": {},
    }
    params = {**(params or {}), "_meta": required_meta | meta}
    headers = {"MCP-Protocol-Version": STATELESS_VERSION, "Mcp-Method": method}
    if "name" in params or "uri" in params:
        headers["Mcp-Name"] = params.get("name", params.get("uri"))
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}, headers


def build_tool_request(tool, /, **arguments):
    return build_stateless_request("tools/call", {"name": tool, "arguments": arguments})


def build_launcher(patch):
    """Return code that imports the module, runs the snippet `patch`, and calls `main`.

    The launcher first reads each attribute that `patch` assigns, so that a misspelled or renamed
    attribute raises AttributeError.
    """
    assignments = [node for node in ast.parse(patch).body if isinstance(node, ast.Assign)]
    targets = [target for node in assignments for target in node.targets]
    attributes = [ast.unparse(target) for target in targets if isinstance(target, ast.Attribute)]
    return LAUNCHER.format(attribute_reads="\n".join(attributes), patch=patch)


@functools.cache
def compile_module():
    """Return the content of a hash-checked .pyc file for the module."""
    flags = struct.pack("<I", 0b11)
    code = marshal.dumps(compile(SOURCE, "sully_mcp.py", "exec"))
    return importlib.util.MAGIC_NUMBER + flags + importlib.util.source_hash(SOURCE) + code


def copy_module(directory, with_bytecode):
    """Write an unmodified sully_mcp.py into `directory`, and return its path."""
    directory.mkdir(exist_ok=True)
    path = directory / "sully_mcp.py"
    path.write_bytes(SOURCE)
    if with_bytecode:
        bytecode_path = directory / f"__pycache__/sully_mcp.{sys.implementation.cache_tag}.pyc"
        bytecode_path.parent.mkdir(exist_ok=True)
        bytecode_path.write_bytes(compile_module())
    return path


def run_serially(test):
    """Mark a test that measures time or patches this process, so that it runs by itself."""
    test.is_serial = True
    return test


def schedule_first(test):
    """Mark a slow test, so that it overlaps with the others."""
    test.is_slow = True
    return test


def skip_autostart(test):
    """Mark a test that needs no daemon, or starts its own, in a class that starts one."""
    test.autostart = False
    return test


def get_test_option(test, name, default=False):
    """Return an option of the test's method, or else of its class."""
    method = getattr(test, test._testMethodName)
    return getattr(method, name, getattr(test, name, default))


class ParallelTestSuite(unittest.TestSuite):
    """Runs tests on a thread pool, and replays their outcomes to the result in order."""

    def run(self, result):
        def record_outcomes(test):
            recorder = mock.Mock(unittest.TestResult(), failfast=False)
            test.run(recorder)
            return recorder.method_calls

        serial_tests = [test for test in self if get_test_option(test, "is_serial")]
        parallel_tests = [test for test in self if test not in serial_tests]
        parallel_tests.sort(key=lambda test: not get_test_option(test, "is_slow"))
        with concurrent.futures.ThreadPoolExecutor(WORKER_COUNT) as pool:
            for outcomes in pool.map(record_outcomes, parallel_tests):
                for name, arguments, _ in outcomes:
                    getattr(result, name)(*arguments)
        for test in serial_tests:
            test.run(result)
        return result


def load_tests(loader, suites, pattern):
    return ParallelTestSuite(itertools.chain.from_iterable(suites))


class HttpResponse:
    """A complete response. `events` holds each JSON message in the body, and `json` the last."""

    def __init__(self, response):
        self.status = response.status
        self.headers = response.headers
        self.body = response.read()
        is_stream = "event-stream" in self.headers["Content-Type"]
        texts = re.findall(rb"data: (.*)", self.body) if is_stream else filter(None, [self.body])
        self.events = [json.loads(text) for text in texts]
        self.json = self.events[-1] if self.events else None


class ToolResult:
    """A `tools/call` result, with its text split into the JSON metadata line and the payload."""

    def __init__(self, result):
        self.content = result["content"]
        self.is_error = result.get("isError", False)
        self.text = self.content[0]["text"]
        first_line, _, self.payload = self.text.partition("\n")
        self.metadata = json.loads(first_line) if first_line.startswith("{") else {}


class GatewayDriver:
    """Runs a copy of the gateway in a temporary HOME, until `close` or the end of a `with` block.

    `python` is the interpreter. With `as_script` the copy runs as `python sully_mcp.py`; otherwise
    it is imported, as when installed, which starts faster. PATH is `bin_directory` followed by
    `path`. If `path` is None, `bin_directory` gets symlinks to PROGRAMS and `python` instead.
    """

    def __init__(self, python=sys.executable, as_script=False, path=None, home_name="home"):
        self.python = str(python)
        self.temp_directory = Path(tempfile.mkdtemp()).resolve()
        self.home = self.temp_directory / home_name
        self.root = self.home / "sully"
        self.data_directory = self.home / ".local/share/sully-mcp"
        self.config_file = self.home / ".config/sully-mcp/config.json"
        self.bin_directory = self.temp_directory / "bin"

        self.bin_directory.mkdir()
        if path is None:
            for name in PROGRAMS.split():
                if program := shutil.which(name):
                    (self.bin_directory / name).symlink_to(program)
            (self.bin_directory / "python3").symlink_to(self.python)
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("XDG_", "MAKE"))
        }
        self.env["HOME"] = str(self.home)
        self.env["PATH"] = f"{self.bin_directory}:{path}" if path else str(self.bin_directory)
        self.env["PREFIX"] = str(self.temp_directory / "usr")

        copy_module(self.home, with_bytecode=not as_script and self.python == sys.executable)
        if as_script:
            self.command = [self.python, "sully_mcp.py"]
        else:
            self.set_patch("")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.terminate_daemon()
        remove_tree(self.temp_directory)

    def set_patch(self, patch):
        """Make later commands import the module and run the snippet `patch` before `main`."""
        self.command = [self.python, "-IS", "-c", build_launcher(patch), str(self.home)]

    def run_program(self, argv, exit_code=0, stdin="", cwd=None, **env):
        """Run `argv` with the gateway's environment plus `env`, and assert its exit code."""
        process = subprocess.run(
            [str(argument) for argument in argv],
            input=stdin,
            capture_output=True,
            timeout=100,
            cwd=cwd or self.home,
            env=self.env | env,
            encoding="utf-8",
        )
        if process.returncode != exit_code or "Traceback" in process.stderr:
            raise AssertionError(
                f"Expected exit code {exit_code} and no traceback, got {process.returncode}:\n"
                f"{process.stdout}{process.stderr}"
            )
        return process

    def run_cli(self, *args, **options):
        return self.run_program([*self.command, *args], **options)

    def read_config(self):
        return json.loads(self.config_file.read_text(encoding="utf-8"))

    def edit_config(self, **changes):
        self.config_file.write_text(json.dumps(self.read_config() | changes))

    def start_daemon(self, patch=None):
        if patch is not None:
            self.set_patch(patch)
        self.attach_daemon(self.run_cli("start", "--port", "0").stdout)

    def restart_daemon(self, patch=None):
        if patch is not None:
            self.set_patch(patch)
        self.attach_daemon(self.run_cli("restart").stdout)

    def attach_daemon(self, output):
        """Set `port`, `url`, `token`, `admin_token` and `pid` from CLI output that has the URL."""
        config = self.read_config()
        self.port = int(re.search(r":(\d+)/mcp", output)[1])
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self.token = config["mcpToken"]
        self.admin_token = config["adminToken"]
        self.pid = self.call_admin("status")["pid"]

    def kill_daemon(self):
        os.kill(self.pid, signal.SIGKILL)
        threads = Path(f"/proc/{self.pid}/task")
        wait_until(lambda: not is_alive(self.pid) and len(list(threads.glob("*"))) <= 1)

    def terminate_daemon(self):
        """Send SIGTERM to the process that holds the lock on daemon.json, and wait for its exit."""
        daemon_file = self.data_directory / "daemon.json"
        with contextlib.suppress(FileNotFoundError), open(daemon_file, "rb") as file:
            if has_exclusive_lock(file):
                pid = json.load(file)["pid"]
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)  # A test may have sent SIGSTOP.
                    os.kill(pid, signal.SIGTERM)
                fcntl.flock(file, fcntl.LOCK_SH)

    def send_request(self, body=None, headers=None, method="POST", path="/mcp", connection=None):
        """Send an HTTP request with the token for `path`. A header set to None is omitted."""
        token = self.admin_token if path == "/admin/v1" else self.token
        headers = {"Authorization": f"Bearer {token}"} | (headers or {})
        headers = {name: value for name, value in headers.items() if value}
        body = json.dumps(body).encode() if isinstance(body, dict | list) else body
        with contextlib.ExitStack() as stack:
            if connection is None:
                connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
                stack.callback(connection.close)
            connection.request(method, path, body, headers)
            return HttpResponse(connection.getresponse())

    def open_session(self, version="2025-11-25"):
        """Send `initialize`, and return the header that identifies the session."""
        params = {"protocolVersion": version, "capabilities": {}}
        response = self.send_rpc({}, "initialize", params, request_id=0)
        return {"Mcp-Session-Id": response.headers["Mcp-Session-Id"]}

    def send_rpc(self, session, method, params=None, request_id=1):
        message = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
        message = {key: value for key, value in message.items() if value is not None}
        return self.send_request(message, session)

    def list_tools(self):
        response = self.send_request(*build_stateless_request("tools/list"))
        return {tool["name"]: tool for tool in response.json["result"]["tools"]}

    def call_tool(self, tool, /, **arguments):
        response = self.send_request(*build_tool_request(tool, **arguments)).json
        if "result" not in response:
            raise AssertionError(f"{tool} returned no result: {response}")
        return ToolResult(response["result"])

    def send_admin_request(self, action, /, **params):
        return self.send_request({"action": action, "params": params}, path="/admin/v1").json

    def call_admin(self, action, /, **params):
        response = self.send_admin_request(action, **params)
        if response["ok"] is not True:
            raise AssertionError(f"{action} failed: {response}")
        return response["result"]


@functools.cache
def generate_config(grants):
    with GatewayDriver() as driver:
        driver.run_cli("allow", *grants)
        return driver.read_config()


class GatewayTestCase(unittest.TestCase, GatewayDriver):
    """A test case that is a new GatewayDriver in each test, with assertions and fixtures."""

    grants = ()  # Allowed in addition to the default grants.
    autostart = True
    has_termux_api = False
    patch = ""  # See build_launcher.
    as_script = False
    home_name = "home"

    def setUp(self):
        GatewayDriver.__init__(self, as_script=self.as_script, home_name=self.home_name)
        self.addCleanup(self.close)
        if self.patch:
            self.set_patch(self.patch)
        if self.has_termux_api:
            self.install_fake_commands(
                *sully_mcp.TERMUX_COMMANDS, "termux-wake-lock", "termux-wake-unlock"
            )
        if self.grants:
            self.write_initial_config()
        if get_test_option(self, "autostart"):
            self.start_daemon()

    def write_initial_config(self):
        """Write the config that `allow` would create for `grants`, without starting a process."""
        tokens = {"mcpToken": secrets.token_hex(32), "adminToken": secrets.token_hex(32)}
        self.config_file.parent.mkdir(mode=0o700, parents=True)
        self.config_file.touch(mode=0o600)
        self.config_file.write_text(json.dumps(generate_config(self.grants) | tokens))

    def assert_call_succeeds(self, tool, /, **arguments):
        result = self.call_tool(tool, **arguments)
        self.assertFalse(result.is_error, result.text)
        return result

    def assert_call_fails(self, error_pattern, tool, /, **arguments):
        result = self.call_tool(tool, **arguments)
        self.assertTrue(result.is_error, result.text[:300])
        self.assertRegex(result.text, f"(?s)^Error: .*({error_pattern})")
        return result

    def assert_admin_fails(self, error_pattern, action, /, **params):
        response = self.send_admin_request(action, **params)
        self.assertIs(response["ok"], False, response)
        self.assertRegex(response["error"]["message"], error_pattern)
        return response["error"]

    def list_child_pids(self):
        """Return the direct and indirect children of this test's gateway."""
        marker = sully_mcp.compute_hmac("child", str(self.data_directory)).encode()
        pids = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if marker in path.read_bytes():
                    pids.append(int(path.parent.name))
        return pids

    def read_process_status(self, key):
        return int(re.search(rf"{key}:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1])

    def count_context_switches(self):
        """Return the count for each of the daemon's threads."""
        counts = {}
        for thread in Path(f"/proc/{self.pid}/task").iterdir():
            values = re.findall(r"switches:\s+(\d+)", (thread / "status").read_text())
            counts[thread.name] = sum(map(int, values))
        return counts

    def open_connection(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        self.addCleanup(connection.close)
        return connection

    def begin_request(self, message, headers, method="POST"):
        """Send a request on a new connection, and return the connection without reading."""
        connection = self.open_connection()
        headers = {"Authorization": f"Bearer {self.token}", **headers}
        connection.request(method, "/mcp", message and json.dumps(message), headers)
        return connection

    def open_stream(self, message, headers, method="POST"):
        """Send a request, and return an iterator over the server-sent events of its response."""
        lines = self.begin_request(message, headers, method).getresponse()
        return (json.loads(line[5:]) for line in lines if line.startswith(b"data:"))

    def send_raw(self, *chunks):
        """Send `chunks` unchanged, and return all bytes received until EOF."""
        with socket.create_connection(("127.0.0.1", self.port), 20) as sock:
            for chunk in chunks:
                sock.sendall(chunk)
            sock.shutdown(socket.SHUT_WR)
            return b"".join(iter(lambda: sock.recv(MIB), b""))

    def build_request_head(self, *header_lines):
        lines = ["POST /mcp HTTP/1.1", "Host: localhost", f"Authorization: Bearer {self.token}"]
        return "\r\n".join([*lines, *header_lines, "", ""]).encode("latin-1")

    def write_file(self, name, data=b"x", modified=None):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        if modified:
            timestamp = datetime.datetime.fromisoformat(modified).timestamp()
            os.utime(path, (timestamp, timestamp))
        return path

    def list_names(self, directory=""):
        """Return the root-relative paths below `directory`, excluding the trash."""
        names = (str(path.relative_to(self.root)) for path in (self.root / directory).rglob("*"))
        return sorted(name for name in names if not name.startswith(".trash"))

    def list_result_names(self, tool, /, **arguments):
        """Return the name column of an `fs_list` or `fs_find` result."""
        lines = self.assert_call_succeeds(tool, **arguments).payload.splitlines()
        return [line.split(" ", 3)[3] for line in lines]

    def read_pages(self, tool, **arguments):
        offset = 0
        pages = []
        while not pages or not pages[-1].metadata["eof"]:
            pages.append(self.call_tool(tool, offset=offset, **arguments))
            offset = pages[-1].metadata["next_offset"]
        return [page.payload for page in pages]

    def pair_client(self, name, *scopes):
        """Return the token of a named client, limited to `scopes` if there are any."""
        options = ["--only", *scopes] if scopes else []
        return json.loads(self.run_cli("pair", "--name", name, *options).stdout)["mcpToken"]

    def use_token(self, token):
        return mock.patch.object(self, "token", token)

    def run_in_background(self, function, /, *args, **kwargs):
        pool = concurrent.futures.ThreadPoolExecutor(1)
        self.addCleanup(pool.shutdown, wait=False)
        return pool.submit(function, *args, **kwargs)

    def start_job(self, command, **options):
        """Start `command`, wait until it prints `up`, and return the job id."""
        result = self.assert_call_succeeds("shell_exec", command=command, wait=0, **options)
        job = result.metadata["job"]
        wait_until(lambda: "up" in self.call_tool("job_output", job=job).payload)
        return job

    def write_script(self, name, text):
        path = self.bin_directory / name
        path.unlink(missing_ok=True)
        path.write_text(f"#!{shutil.which('sh')}\n{text}\n")
        path.chmod(0o755)

    def require_programs(self, *names):
        for name in names:
            if not shutil.which(name):
                self.skipTest(f"{name} is not installed")
            if not (self.bin_directory / name).exists():
                (self.bin_directory / name).symlink_to(shutil.which(name))

    def create_shared_storage(self):
        """Create the layout of termux-setup-storage, and return the symlink's target."""
        shared = self.temp_directory / "emulated/0"
        shared.mkdir(parents=True)
        (self.home / "storage").mkdir()
        (self.home / "storage/shared").symlink_to(shared)
        return shared

    def install_fake_commands(self, *names):
        for name in names:
            (self.bin_directory / name).write_text(f"#!{sys.executable} -IS\n{FAKE_COMMAND}")
            (self.bin_directory / name).chmod(0o755)

    def stub_termux_command(self, name, **settings):
        """Set the `reply`, `delay` or `photo` of the fake `termux-NAME`."""
        for setting, value in settings.items():
            data = value if isinstance(value, bytes) else str(value).encode()
            (self.temp_directory / f"termux-{name}.{setting}").write_bytes(data)

    def read_fake_calls(self):
        return read_json_lines(self.temp_directory / "calls")

    def read_termux_calls(self, name):
        return [call for call in self.read_fake_calls() if call["command"] == f"termux-{name}"]

    def call_termux_api(self, name, *args, **arguments):
        return self.call_tool("termux_api", command=f"termux-{name}", args=args, **arguments)

    def build_upstream_entry(self, name, *quirks, **fields):
        args = ["-IS", "-c", FAKE_UPSTREAM, str(self.temp_directory / f"{name}.log"), *quirks]
        return {"command": sys.executable, "args": args, **fields}

    def add_upstream(self, name, *quirks, **fields):
        """Add a fake upstream by editing the config, which starts no process."""
        entry = self.build_upstream_entry(name, *quirks, **fields)
        self.edit_config(upstreams=self.read_config()["upstreams"] | {name: entry})

    def read_upstream_messages(self, name, method):
        messages = read_json_lines(self.temp_directory / f"{name}.log")
        return [message for message in messages if message.get("method") == method]

    def get_upstream_status(self, name):
        rows = self.call_admin("upstreams.list")["upstreams"]
        return next(row for row in rows if row["id"] == name)

    def list_exposed_tools(self):
        """Return the names of the listed tools that are not built in."""
        return [name for name in self.list_tools() if name not in sully_mcp.BUILTIN_TOOLS]


# ==== Source and README ===========================================================================


class SourceTest(unittest.TestCase):
    def test_imports_only_the_standard_library(self):
        names = set()
        for node in ast.walk(ast.parse(SOURCE)):
            if isinstance(node, ast.ImportFrom):
                names.add(node.module)
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        self.assertEqual({x.partition(".")[0] for x in names} - sys.stdlib_module_names, set())


class CoreBoundaryTest(unittest.TestCase):
    """Part 2 of the module reaches scopes, processes, sockets and paths only through the core."""

    # Part 2 may use only these modules, and of those with a list only the listed attributes.
    PURE_MODULES = """base64 errno fnmatch hashlib heapq hmac itertools json math pyexpat re shlex
        stat struct textwrap threading time unicodedata zlib""".split()
    PURE_NAMES = """codecs.BOM_UTF8 codecs.getincrementaldecoder codecs.iterdecode codecs.lookup
        os.fsdecode os.fsencode os.getpid os.path.basename os.path.splitext os.pread os.strerror
        os.urandom sys.float_info.max zipfile.BadZipFile""".split()
    PURE_EXPRESSIONS = ("io.FileIO", "zipfile.ZipFile")  # Checked by mypy through BoundedFile.
    IMPORTS = ("import pyexpat", "import zipfile")
    REFLECTION_NAMES = """__builtins__ __import__ breakpoint compile delattr eval exec getattr
        globals locals open setattr vars""".split()

    # These sections run only for the owner. They may use paths and signals, but only the core
    # starts their programs and opens their connections.
    OWNER_SECTIONS = ("Daemon", "Stdio relay", "Command line")
    OWNER_PATTERN = r"""(?x) open | vars | (argparse|fcntl|signal|sys) \..*
        | os\.(?!exec|spawn|posix_spawn|system|popen).* | shutil\.(which|get_terminal_size)
        | socket\.(SHUT_RDWR|socket) | (State|Writable)Path"""

    # A core name that confers authority, and the sections that may call it.
    RESTRICTED_CALLS = {  # noqa: RUF012
        "Account": (),
        "Principal": (),
        "Program": (),
        "ReadablePath": (),
        "StatePath": (),
        "WritablePath": ("Journal",),
        "WriteResolver": (),
        "PathRules": (),
        "Listing": (),
        "Policy": OWNER_SECTIONS,
        "authenticate": OWNER_SECTIONS,
        "RequestContext": ("Dispatcher", "Admin"),
        "Tool": ("Read tools", "Job tools", "Upstreams", "Dispatcher", "Admin"),
        "execute_call": ("Dispatcher", "Admin"),
        "edit_config": ("Admin", *OWNER_SECTIONS),
        "update_config": OWNER_SECTIONS,
        "open_listener": ("Admin", "Daemon"),
        "prepare_upstream": ("Upstreams",),
        "UpstreamEndpoint": ("Upstreams",),
        "run_helper": ("Images", "Documents", "Termux tools", "Daemon"),
        "run_self": OWNER_SECTIONS,
        "exec_updater": OWNER_SECTIONS,
        "request_daemon": OWNER_SECTIONS,
        "scan_media": ("Transactions",),
        "_replace": ("Transactions",),
        "CONFIG_DIR": OWNER_SECTIONS,
        "CONFIG_FILE": ("Admin", *OWNER_SECTIONS),
    }

    def setUp(self):
        text = SOURCE.decode()
        self.tree = ast.parse(text)
        self.sections = [
            (text.count("\n", 0, match.start()) + 1, match[1])
            for match in re.finditer(r"(?m)^# ==== (.+?) =", text)
        ]
        boundary = next(line for line, title in self.sections if title == "Jobs")
        self.core = [node for node in self.tree.body if node.lineno < boundary]
        self.features = [node for node in self.tree.body if node.lineno > boundary]

    def get_section(self, node):
        return [title for line, title in self.sections if line <= node.lineno][-1]

    def list_bound_names(self, statement):
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            return {statement.name}
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        return {node.id for node in names if isinstance(node.ctx, ast.Store)}

    def walk_features(self):
        """Yield each node of Part 2 with its parent, omitting type annotations."""
        stack = [(self.tree, statement) for statement in self.features]
        while stack:
            parent, node = stack.pop()
            yield parent, node
            annotations = (getattr(node, "annotation", None), getattr(node, "returns", None))
            stack += [(node, x) for x in ast.iter_child_nodes(node) if x not in annotations]

    def list_references(self):
        """Yield each complete dotted name in Part 2, with its node and its parent."""
        for parent, node in self.walk_features():
            if isinstance(node, ast.Name | ast.Attribute) and not isinstance(parent, ast.Attribute):
                yield re.sub(r"(?s).*[)\]]", "", ast.unparse(node)), node, parent

    def is_owner_name(self, name, node):
        is_owner_section = self.get_section(node) in self.OWNER_SECTIONS
        return is_owner_section and re.fullmatch(self.OWNER_PATTERN, name)

    def test_docstring_lists_sections(self):
        listed = re.findall(r"(?m)^    (\w+(?: \w+)?)  +\w", sully_mcp.__doc__)
        self.assertEqual(listed, [title for _, title in self.sections])

    def test_sections_depend_backwards(self):
        titles = [title for _, title in self.sections]
        definitions = {}
        for statement in self.tree.body[1:]:
            for name in self.list_bound_names(statement):
                definitions.setdefault(name, titles.index(self.get_section(statement)))
        forward_references = []
        for statement in self.tree.body[1:]:
            nodes = list(ast.walk(statement))
            local_names = {node.arg for node in nodes if isinstance(node, ast.arg)}
            names = [node for node in nodes if isinstance(node, ast.Name)]
            local_names |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
            index = titles.index(self.get_section(statement))
            forward_references += [
                (node.id, node.lineno)
                for node in names
                if node.id not in local_names and definitions.get(node.id, 0) > index
            ]
        self.assertEqual(forward_references, [])

    def test_features_use_pure_modules(self):
        modules = {name for name, value in vars(sully_mcp).items() if inspect.ismodule(value)}
        impure_names = (modules | {"zipfile", *self.REFLECTION_NAMES}) - set(self.PURE_MODULES)
        violations = []
        for name, node, parent in self.list_references():
            is_pure = name in self.PURE_NAMES or (
                name in self.PURE_EXPRESSIONS
                and re.match(r"class BoundedFile|zipfile.ZipFile\(BoundedFile", ast.unparse(parent))
            )
            is_socket_call = name == "socket.socket" and isinstance(parent, ast.Call)
            is_allowed = is_pure or (self.is_owner_name(name, node) and not is_socket_call)
            if name.partition(".")[0] in impure_names and not is_allowed:
                violations.append((name, node.lineno))
        self.assertEqual(violations, [])

    def test_features_import_nothing(self):
        nodes = [node for _, node in self.walk_features()]
        imports = {ast.unparse(x) for x in nodes if isinstance(x, ast.Import | ast.ImportFrom)}
        self.assertEqual(imports, set(self.IMPORTS))

    def test_features_avoid_private_names(self):
        public_names = """_ _asdict _exit _meta _replace __annotations__ __doc__ __init__
            __name__""".split()
        violations = []
        for _, node in self.walk_features():
            name = getattr(node, "id", None) or getattr(node, "attr", "")
            if name.startswith("_") and name not in public_names:
                violations.append((name, node.lineno))
        self.assertEqual(violations, [])

    def test_features_leave_core_unchanged(self):
        core_names = set().union(*map(self.list_bound_names, self.core))
        core_names = {name for name in core_names if not name.islower() or "_" in name}
        core_pattern = rf"({'|'.join(core_names)})\b|[^[]*\b(policy|principal|rules|directories)\b."
        mutator_pattern = r".*\.(add|append|clear|extend|insert|pop|setdefault|update)"
        allowed_pattern = r".*policy\.(is_stopping|subscribers\.append)"
        violations = []
        for name, node, _ in self.list_references():
            is_write = not isinstance(node.ctx, ast.Load) or re.fullmatch(mutator_pattern, name)
            if (
                is_write
                and re.match(core_pattern, name)
                and not re.fullmatch(allowed_pattern, name)
            ):
                violations.append((name, node.lineno))
        for _, node in self.walk_features():
            is_item_write = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
            if is_item_write and re.match(core_pattern, ast.unparse(node)):
                violations.append((ast.unparse(node), node.lineno))
            if isinstance(node, ast.ClassDef) and self.RESTRICTED_CALLS.keys() & {
                ast.unparse(base) for base in node.bases
            }:
                violations.append((node.name, node.lineno))
        redefined = core_names & set().union(*map(self.list_bound_names, self.features))
        self.assertEqual([*violations, *redefined], [])

    def test_restricted_calls_stay_confined(self):
        source_lines = SOURCE.decode().split("\n")
        violations = []
        for name, node, _ in self.list_references():
            restricted = self.RESTRICTED_CALLS.keys() & name.split(".")
            is_predicate = name == "StatePath.try_lstat"
            sections = self.RESTRICTED_CALLS[min(restricted)] if restricted else None
            is_type = re.match(r"\w+ = (Callable|tuple)\[", source_lines[node.lineno - 1])
            is_allowed = is_type or is_predicate or self.is_owner_name(name, node)
            if sections is not None and self.get_section(node) not in sections and not is_allowed:
                violations.append((name, node.lineno))
        self.assertEqual(violations, [])

    def test_features_keep_type_checks(self):
        """`cast`, `type(path)(text)` and `type: ignore` would pass text to mypy as a path."""
        calls = [ast.unparse(x) for _, x in self.walk_features() if isinstance(x, ast.Call)]
        escapes = [call for call in calls if re.match(r"cast\((?!Filters)|type\([^()]*\)\(", call)]
        self.assertEqual(escapes, [])
        directives = set(re.findall(rb"type:\s*ignore\S*|#\s*mypy:", SOURCE))
        self.assertEqual(directives, {b"type: ignore[type-arg]"})

    def test_core_ignores_public_config(self):
        """Part 2 can modify `policy.config`, so no decision may depend on that copy."""
        nodes = [node for statement in self.core for node in ast.walk(statement)]
        reads = [
            ast.unparse(node)
            for node in nodes
            for child in ast.iter_child_nodes(node)
            if getattr(child, "attr", "") == "config" and isinstance(child.ctx, ast.Load)
        ]
        self.assertEqual(reads, ["subscriber(self.config)"])

    def test_handlers_run_only_through_pipeline(self):
        handlers = {listed.tool._handler.__name__ for listed in sully_mcp.BUILTIN_TOOLS.values()}
        self.assertEqual([name for name, _, _ in self.list_references() if name in handlers], [])

    def test_tools_use_own_row(self):
        for name, listed in sully_mcp.BUILTIN_TOOLS.items():
            with self.subTest(name):
                effect, scopes = sully_mcp._TOOL_SCOPES[name]
                is_write = bool(scopes) and effect is not sully_mcp.Effect.READ
                self.assertEqual(listed.tool._scopes, scopes.split() + ["write"] * is_write)

    def test_unlisted_tool_cannot_register(self):
        with self.assertRaises(KeyError):
            sully_mcp.register_tool("fs_new")(lambda context: {})


class ReadmeTest(GatewayTestCase):
    autostart = False
    as_script = True

    def read_section(self, title):
        text = (PROJECT_DIRECTORY / "README.md").read_text(encoding="utf-8")
        return text.partition(f"\n## {title}\n")[2].partition("\n## ")[0]

    def read_first_column(self, title):
        cells = re.findall(r"(?m)^\| (`.*?) \|", self.read_section(title))
        return {name for cell in cells for name in re.findall("`(.*?)`", cell)}

    def run_blocks(self, title):
        """Run the section's shell blocks verbatim, except for `pkg` commands."""
        blocks = re.findall(r"(?s)```sh\n(.*?)```", self.read_section(title))
        return self.run_program(["sh", "-ec", re.sub("(?m)^pkg .*", "", "".join(blocks))]).stdout

    def test_shell_examples_run(self):
        self.run_cli("setup", "--port", "0")
        (self.bin_directory / "python").symlink_to(sys.executable)
        downloads = self.create_shared_storage()
        (self.home / "storage/downloads").symlink_to(downloads)
        (self.home / "sully_mcp.py").rename(downloads / "sully_mcp.py")
        self.assertIn(self.read_config()["mcpToken"], self.run_blocks("Quick start"))

        (downloads / "Bill.PDF").write_text("42")
        self.assertIn("/pdf/Bill.PDF", self.run_blocks("First steps"))
        self.assertEqual(sorted(os.listdir(downloads)), ["Bill.PDF", "sully_mcp.py"])
        self.assertEqual(
            self.read_config()["clients"]["notes"]["only"], ["files", "~/storage/downloads"]
        )

    def test_tables_match_module(self):
        self.assertEqual(
            self.read_first_column("Tools") - {"profile_<id>", "<id>__<tool>"},
            set(sully_mcp.BUILTIN_TOOLS),
        )
        self.assertEqual(self.read_first_column("Admin"), set(sully_mcp.ADMIN_ACTIONS))
        self.assertEqual(self.read_first_column("Grants"), set(sully_mcp.GRANTS))
        self.assertEqual(
            self.read_first_column("Config"), set(sully_mcp.CONFIG_SCHEMA["properties"])
        )

    def test_tool_arguments_match_schemas(self):
        for name, tool in sully_mcp.BUILTIN_TOOLS.items():
            with self.subTest(name):
                row = re.search(rf"(?m)^\|[^|]*`{name}`[^|]*\|([^|]*)", self.read_section("Tools"))[
                    1
                ]
                schema = tool.listing["inputSchema"]
                expected = {
                    x + "?" * (x not in schema.get("required", ())) for x in schema["properties"]
                }
                self.assertEqual(set(re.findall(r"`([\w?]+)`", row)), expected, name)

    def test_named_security_tests_exist(self):
        named = re.findall(r"`([A-Z]\w+)\.(test_\w+)`", self.read_section("Security"))
        self.assertGreater(len(named), 8)
        self.assertEqual([x for x in named if not hasattr(globals().get(x[0]), x[1])], [])


# ==== Command line and config =====================================================================


class CommandLineTest(GatewayTestCase):
    autostart = False
    as_script = True

    def test_start_prints_no_token(self):
        process = self.run_cli("start", "--port", "0")
        self.attach_daemon(process.stdout)
        self.assertNotRegex(process.stdout + process.stderr, "[0-9a-f]{64}")
        self.assertIn("sully_mcp.py pair", process.stdout)

    def test_start_creates_private_config(self):
        self.start_daemon()
        self.assertNotEqual(self.token, self.admin_token)
        self.assertEqual(self.config_file.stat().st_mode & 0o777, 0o600)
        self.assertEqual(self.data_directory.stat().st_mode & 0o777, 0o700)

    def test_call_invokes_tool(self):
        self.start_daemon()
        self.assertEqual(self.run_cli("call", "echo_safe", '{"text":"안녕"}').stdout, "안녕\n")

    def test_call_lists_tools(self):
        self.start_daemon()
        self.assertIn("fs_read\n", self.run_cli("call").stdout)

    def test_call_reports_tool_error(self):
        self.start_daemon()
        self.assertIn(
            "Error:", self.run_cli("call", "fs_read", '{"path":"no"}', exit_code=1).stdout
        )

    def test_stopped_daemon_exits_3(self):
        for args in (["status"], ["call"], ["admin", "jobs.list"]):
            with self.subTest(args):
                self.assertIn("start", self.run_cli(*args, exit_code=3).stderr)

    def test_usage_error_exits_2(self):
        for args in (
            ["frobnicate"],
            ["allow", "sheel"],
            ["start", "--port", "x"],
            ["call", "fs_read", "a.txt"],
        ):
            with self.subTest(args):
                self.assertTrue(self.run_cli(*args, exit_code=2).stderr)

    def test_invalid_value_exits_1(self):
        self.assertIn("port", self.run_cli("setup", "--port", "70000", exit_code=1).stderr)
        self.assertIn("line 1", self.run_cli("call", "echo_safe", "{oops", exit_code=1).stderr)

    def test_version_option(self):
        self.assertIn(sully_mcp.VERSION, self.run_cli("--version").stdout)

    def test_setup_is_idempotent(self):
        self.run_cli("setup", "--port", "1234")
        before = self.read_config()
        self.run_cli("setup")
        self.assertEqual(self.read_config(), before)
        self.assertEqual(before["port"], 1234)

    def test_setup_honours_xdg_variables(self):
        self.run_cli(
            "setup",
            XDG_CONFIG_HOME=f"{self.temp_directory}/c",
            XDG_DATA_HOME=f"{self.temp_directory}/d",
        )
        self.assertTrue((self.temp_directory / "c/sully-mcp/config.json").exists())
        self.assertTrue((self.temp_directory / "d/sully-mcp").is_dir())

    def test_concurrent_starts_share_daemon(self):
        outputs = map_in_parallel(lambda _: self.run_cli("start", "--port", "0").stdout, range(5))
        self.assertEqual(len(set(outputs)), 1)

    def test_port_conflict_reported(self):
        with socket.create_server(("127.0.0.1", 0)) as other:
            port = other.getsockname()[1]
            self.assertIn("--port", self.run_cli("start", "--port", port, exit_code=1).stderr)
            self.assertIn(f"Port {port} is unavailable", self.run_cli("doctor", exit_code=1).stdout)

    def test_restart_replaces_daemon(self):
        self.start_daemon()
        first = self.pid
        self.restart_daemon()
        self.assertFalse(is_alive(first))
        self.assertEqual(json.loads(self.run_cli("status", "--json").stdout)["pid"], self.pid)

    def test_stop_closes_port(self):
        self.start_daemon()
        self.run_cli("stop")
        self.assertRaises(ConnectionRefusedError, self.send_raw, b"")

    def test_admin_action_stops_daemon(self):
        self.start_daemon()
        self.assertEqual(self.call_admin("gateway.stop"), {"stopping": True})
        wait_until(lambda: not is_alive(self.pid))

    def test_unrelated_process_never_contacted(self):
        self.start_daemon()
        self.kill_daemon()
        with subprocess.Popen(["sleep", "30"]) as unrelated_process:
            self.addCleanup(unrelated_process.kill)
            with socket.create_server(("127.0.0.1", self.port)) as other_listener:
                stale = {"pid": unrelated_process.pid, "url": f"http://127.0.0.1:{self.port}/mcp"}
                (self.data_directory / "daemon.json").write_text(json.dumps(stale))
                self.run_cli("call", exit_code=3)
                self.run_cli("admin", "status", exit_code=3)
                self.run_cli("stop")
                other_listener.setblocking(False)
                self.assertRaises(BlockingIOError, other_listener.accept)
            self.assertIsNone(unrelated_process.poll())
            unrelated_process.kill()

    def test_pair_prints_both_tokens(self):
        self.start_daemon()
        process = self.run_cli("pair")
        url = f"http://127.0.0.1:{self.port}/mcp"
        self.assertIn("Never paste", process.stderr)
        both = {"mcpToken": self.token, "adminToken": self.admin_token}
        self.assertEqual(
            json.loads(process.stdout), {"url": url, "adminUrl": url[:-3] + "admin/v1"} | both
        )

    def test_pair_sullyos_format(self):
        self.start_daemon()
        url = self.url
        lines = self.run_cli("pair", "--client", "sullyos").stdout.splitlines()
        self.assertEqual(lines[:2], [url, self.token])
        self.run_cli(*lines[-1].split()[2:])
        self.assertEqual(len(self.read_config()["origins"]), 3)

    def test_pair_json_format(self):
        self.start_daemon()
        url = self.url
        entry = json.loads(self.run_cli("pair", "--client", "json").stdout)["mcpServers"]["sully"]
        self.assertEqual(
            entry,
            {"type": "http", "url": url, "headers": {"Authorization": f"Bearer {self.token}"}},
        )

    def test_allow_updates_config(self):
        (self.home / "my notes").mkdir()
        self.run_cli("allow", "all", "./my notes/", "HTTPS://Example.org:443/app/")
        self.assertEqual(
            set(sully_mcp.GRANTS) - set(self.read_config()["grants"]), {"purge", "shell"}
        )
        self.assertEqual(self.read_config()["roots"], ["~/sully", "~/my notes"])
        self.assertEqual(self.read_config()["origins"], ["https://example.org"])

    def test_allow_shell_warns(self):
        self.assertIn("every token", self.run_cli("allow", "shell").stdout)

    def test_deny_updates_config(self):
        (self.home / "my notes").mkdir()
        self.run_cli("allow", "all", "shell", "~/my notes", "https://example.org")
        self.assertIn(
            "Refresh", self.run_cli("deny", "all", "~/my notes", "https://example.org").stdout
        )
        self.assertEqual(
            [self.read_config()[x] for x in ("grants", "roots", "origins")], [[], ["~/sully"], []]
        )

    def test_invalid_root_rejected(self):
        self.assertIn("not a directory", self.run_cli("allow", "./missing", exit_code=1).stderr)
        self.assertIn("protected", self.run_cli("allow", self.data_directory, exit_code=1).stderr)
        self.assertIn("not one of", self.run_cli("deny", "./typo", exit_code=1).stderr)

    def test_logs_limits_line_count(self):
        self.start_daemon()
        self.assert_call_succeeds("fs_write", path="a.txt", content="private words")
        self.assertRegex(
            self.run_cli("logs", "-n", "1").stdout, r"^\S+ \S+ .mcp. fs_write ok: .*\n$"
        )

    def test_logs_follows_new_lines(self):
        self.start_daemon()
        self.assert_call_succeeds("fs_write", path="a.txt", content="private words")
        options = {"cwd": self.home, "env": self.env, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*self.command, "logs", "-f", "-n", "1"], **options) as follower:
            self.addCleanup(follower.kill)
            self.assertIn("fs_write", follower.stdout.readline())
            self.assert_call_succeeds("echo_safe", text="private words")
            self.assertRegex(follower.stdout.readline(), r"echo_safe ok\n")
            follower.kill()

    def test_output_is_always_utf8(self):
        self.run_cli("setup")
        self.edit_config(roots=["~/문서"])
        plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
        self.assertIn("~/문서", self.run_cli("allow", **plain).stdout)

    def test_daemon_closes_inherited_pipes(self):
        script = "python3 sully_mcp.py start --port 0 3>&1 >/dev/null | cat"
        self.assertEqual(self.run_program(["sh", "-c", script]).stdout, "")
        self.run_cli("status")

    def test_job_cannot_restart_daemon(self):
        self.run_cli("allow", "shell")
        self.start_daemon()
        result = self.call_tool("shell_exec", command=f"{sys.executable} ~/sully_mcp.py restart")
        self.assertEqual(result.is_error, True)
        self.assertEqual(self.call_admin("status")["pid"], self.pid)

    def test_sibling_modules_never_imported(self):
        for name in ("json", "argparse", "hmac", "__future__", "_strptime", "gettext", "locale"):
            (self.home / f"{name}.py").write_text("raise SystemExit('planted')")
        self.start_daemon()
        self.assertEqual(self.assert_call_succeeds("echo_safe", text="x").text, "x")

    def test_ipv6_loopback(self):
        self.run_cli("setup", "--port", "0")
        self.edit_config(host="::1")
        self.assertIn("http://[::1]:", self.run_cli("start").stdout)
        self.assertEqual(self.run_cli("call", "echo_safe", '{"text":"6"}').stdout, "6\n")

    def test_help_layout(self):
        for args in ([], ["help"]):
            with self.subTest(args):
                lines = self.run_cli(*args).stdout.splitlines()
                self.assertEqual([x.split()[0] for x in lines[2:5]], ["start", "pair", "allow"])
                self.assertLessEqual(max(map(len, lines)), 45)

    def test_admin_lists_actions(self):
        self.assertLessEqual({*sully_mcp.ADMIN_ACTIONS}, set(self.run_cli("admin").stdout.split()))

    def test_allow_describes_grants(self):
        self.assertIn("sms-send: send text messages", self.run_cli("allow").stdout)
        self.assertRegex(
            self.run_cli("allow", "all").stdout, "sending text messages and placing calls"
        )

    def test_pair_copy_excludes_admin_token(self):
        self.run_cli("setup")
        for args in ([], ["--client", "sullyos"], ["--client", "json"]):
            with self.subTest(args):
                output = self.run_cli("pair", "--copy", *args).stdout
                copied = base64.b64decode(re.search("\x1b]52;c;(.*)\a", output)[1]).decode()
                self.assertNotIn(self.read_config()["adminToken"], output)
                self.assertIn(self.read_config()["mcpToken"], copied)
                self.assertEqual(len(copied) == 64, "json" not in args)

    def test_start_with_closed_streams(self):
        self.run_cli("setup", "--port", "0")
        for redirections in (">&-", "<&- 2>&-", "<&- >&- 2>&-"):
            with self.subTest(redirections):
                self.run_program(["sh", "-c", f"python3 sully_mcp.py start {redirections}"])
                self.assertEqual(self.run_cli("call", "echo_safe", '{"text":"up"}').stdout, "up\n")
                self.terminate_daemon()

    def test_script_memory_matches_installed(self):
        self.run_cli("setup", "--port", "0")
        self.attach_daemon(self.run_cli("start").stdout)
        as_copy = self.read_process_status("VmRSS")
        self.assertEqual(self.list_child_pids(), [])
        copy_module(self.home, with_bytecode=True)
        self.restart_daemon(patch="")
        self.assertLess(as_copy - self.read_process_status("VmRSS"), 2048)


class KeyValueTest(GatewayTestCase):
    def update_upstream(self, *words):
        """Update a disabled upstream that has two variables, and return its new entry."""
        entry = {"command": "x", "env": {"A": "1", "B": "2"}, "timeout": 5, "enabled": False}
        self.edit_config(upstreams={"up": entry})
        self.run_cli("admin", "upstreams.update", "id=up", *words)
        return self.read_config()["upstreams"]["up"]

    def test_text_kept_verbatim(self):
        for text in ("a=b=c", "007", "true", "null", "[1]", '{"a":1}', "@file", "안녕 ."):
            with self.subTest(text):
                self.assertEqual(
                    self.run_cli("call", "echo_safe", f"text={text}").stdout, f"{text}\n"
                )

    def test_call_converts_by_schema(self):
        self.write_file("1")
        self.run_cli("call", "fs_delete", "path=1", "dry_run=false")
        self.assertEqual(self.list_names(), [])

    def test_upstream_schema_converts_words(self):
        properties = {"ids": {"type": "array", "items": {"type": "integer"}}}
        schema = {"type": "object", "properties": properties | {"zip": {"type": "string"}}}
        tool = {"name": "do", "inputSchema": schema, "annotations": {"readOnlyHint": True}}
        (self.temp_directory / "up.log.tools").write_text(json.dumps([tool]))
        self.add_upstream("up")
        output = self.run_cli("call", "up__do", "ids=1", "ids=2", "zip=3").stdout
        self.assertEqual(json.loads(output)["arguments"], {"ids": [1, 2], "zip": "3"})

    def test_admin_converts_by_schema(self):
        self.assertEqual(self.update_upstream("timeout=90")["timeout"], 90)

    def test_single_word_fills_list(self):
        self.assertEqual(self.update_upstream("args=8080")["args"], ["8080"])

    def test_repeated_key_fills_list(self):
        entry = self.update_upstream("args=-y", "args=--port=1", "args=true")
        self.assertEqual(entry["args"], ["-y", "--port=1", "true"])

    def test_null_removes_field(self):
        self.assertNotIn("timeout", self.update_upstream("timeout=null"))

    def test_variable_keeps_others(self):
        self.assertEqual(self.update_upstream("env.B=3")["env"], {"A": "1", "B": "3"})

    def test_null_removes_variable(self):
        self.assertEqual(self.update_upstream("env.B=null")["env"], {"A": "1"})

    def test_dotted_keys_build_objects(self):
        words = [f"mcpServers.time.{x}" for x in ("command=uvx", "args=time", "enabled=false")]
        self.run_cli("admin", "upstreams.import", *words)
        expected = {"command": "uvx", "args": ["time"], "enabled": False}
        self.assertEqual(self.read_config()["upstreams"], {"time": expected})

    def test_foreign_flags_converted(self):
        words = ["a.command=true", "a.disabled=false", "b.command=true", "b.isActive=false"]
        self.run_cli("admin", "upstreams.import", *(f"servers.{word}" for word in words))
        entries = self.read_config()["upstreams"].values()
        self.assertEqual([entry.get("enabled", True) for entry in entries], [True, False])

    def test_profile_defined_by_words(self):
        words = ["id=p", "command=printf", "args=42", "readOnly=true", "timeout=5"]
        self.run_cli("admin", "profiles.upsert", *words)
        self.assertEqual(self.assert_call_succeeds("profile_p").payload, "42")

    def test_client_removed_by_id(self):
        self.pair_client("notes")
        self.run_cli("admin", "clients.remove", "id=notes")
        self.assertFalse(self.read_config().get("clients"))

    def test_invalid_words_exit_2(self):
        for words in (["text"], ["=a"], ["text=a", "text=b"]):
            with self.subTest(words):
                self.run_cli("call", "echo_safe", *words, exit_code=2)

    def test_curly_quotes_rejected(self):
        result = self.run_cli("call", "fs_mkdir", "path=\u2018a\u2019", exit_code=2)
        self.assertIn("curly quote", result.stderr)

    def test_dash_starts_option(self):
        self.assertIn("grants", json.loads(self.run_cli("status", "\u2014json").stdout))

    def test_nested_argument_expands_home(self):
        words = [f"mcpServers.a.{word}" for word in ("command=cat", "args=~/a", "enabled=false")]
        self.run_cli("admin", "upstreams.import", *words)
        self.assertEqual(self.read_config()["upstreams"]["a"]["args"], [f"{self.home}/a"])


class PairingFormatTest(GatewayTestCase):
    def assert_entry_format(self, client, transport, url_key):
        servers = json.loads(self.run_cli("pair", "--client", client).stdout)["mcpServers"]
        headers = {"Authorization": f"Bearer {self.token}"}
        expected = {"type": transport, url_key: self.url, "headers": headers}
        self.assertEqual(servers, {"sully": expected})

    def test_kelivo_gets_base_url(self):
        self.assert_entry_format("kelivo", "http", "baseUrl")

    def test_rikkahub_gets_streamable_http(self):
        self.assert_entry_format("rikkahub", "streamable_http", "url")


class ConfigTest(GatewayTestCase):
    def test_edit_applies_immediately(self):
        for grants in (["files"], ["shell"]) * 20:
            with self.subTest(grants):
                self.edit_config(grants=grants)
                self.assertEqual("fs_read" in self.list_tools(), grants == ["files"])

    def test_invalid_config_preserved(self):
        good = self.read_config()
        cases = {
            '{\n  "port": 1,\n}': "line [23] column",
            '{"port": 1, "port": 2}': "'port' appears twice",
            json.dumps(good | {"format": 2, "new": 1}): "newer",
            json.dumps(good | {"host": "0.0.0.0"}): "host must",
            json.dumps(good | {"grant": []}): "'grant' is unknown",
            json.dumps(good | {"adminToken": self.token}): "must differ",
            json.dumps(good | {"profiles": {"a": {"args": []}}}): "profiles.a.command",
        }
        for text, error_pattern in cases.items():
            with self.subTest(text):
                self.config_file.write_text(text)
                self.assertRegex(
                    self.run_cli("allow", "sms", exit_code=1).stderr,
                    f"config.json.*{error_pattern}",
                )
                self.assertRegex(self.call_admin("status")["configError"], error_pattern)
                self.assertEqual(self.config_file.read_text(), text)
        self.assertIn("last valid config", self.run_cli("status").stdout)
        self.run_cli("restart", exit_code=1)
        self.assertEqual(self.assert_call_succeeds("echo_safe", text="up").text, "up")

    @skip_autostart
    def test_editor_encodings_accepted(self):
        self.run_cli("setup")
        text = json.dumps(self.read_config() | {"roots": ["~/문서"]}, indent=1, ensure_ascii=False)
        for codec in ("utf-8-sig", "utf-16", "utf-16-be"):
            with self.subTest(codec):
                self.config_file.write_bytes(text.replace("\n", "\r\n").encode(codec))
                self.assertIn("~/문서", self.run_cli("allow").stdout)

    @skip_autostart
    def test_legacy_encoding_rejected(self):
        self.run_cli("setup")
        text = json.dumps(self.read_config() | {"roots": ["~/문서"]}, ensure_ascii=False)
        self.config_file.write_bytes(text.encode("cp949"))
        self.assertIn("UTF-8", self.run_cli("allow", exit_code=1).stderr)

    def test_concurrent_edits_all_persist(self):
        def add_entry(index):
            if index % 4:
                return self.call_admin("profiles.upsert", id=f"p{index}", command="true")
            return self.run_cli("allow", f"https://h{index}.example")

        map_in_parallel(add_entry, range(32))
        self.assertEqual(len(self.read_config()["profiles"]), 24)
        self.assertEqual(len(self.read_config()["origins"]), 8)

    def test_rotation_invalidates_sessions(self):
        session = self.open_session()
        fresh = self.call_admin("tokens.rotate", which="mcp")
        self.assertEqual(list(fresh), ["mcpToken"])
        self.assertEqual(self.send_rpc(session, "ping").status, 401)
        self.token = fresh["mcpToken"]
        self.assertEqual(self.send_rpc(session, "ping").status, 404)

    def test_revocation_invalidates_both_tokens(self):
        self.assertNotRegex(json.dumps(self.call_admin("pair.revoke")), "[0-9a-f]{64}")
        self.assertEqual(self.send_rpc({}, "ping").status, 401)
        self.assertEqual(self.send_request({"action": "status"}, path="/admin/v1").status, 401)

    def test_admin_error_format(self):
        for body in (b"{", [], {"action": "nope"}, {"action": "status", "params": {"x": 1}}):
            with self.subTest(body):
                reply = self.send_request(body, path="/admin/v1").json
                self.assertEqual(reply["ok"], False)
                self.assertEqual(set(reply["error"]), {"code", "message"})
        reply = self.send_request({}, {"Authorization": None}, path="/admin/v1").json
        self.assertEqual(reply["error"]["code"], "unauthorized")

    def test_capabilities_keys(self):
        keys = {"protocols", "tools", "grants", "roots", "termux", "limits"}
        self.assertEqual(set(self.call_admin("capabilities")), keys)

    @skip_autostart
    def test_admin_works_without_daemon(self):
        self.run_cli("setup")
        self.run_cli("admin", "profiles.upsert", "-", stdin='{"id":"a","command":"true"}')
        self.run_cli("admin", "upstreams.import", '{"servers":{"b":{"command":"true"}}}')
        self.assertIn('"stopped"', self.run_cli("admin", "upstreams.list").stdout)
        self.assertIn('"echo_safe"', self.run_cli("admin", "capabilities").stdout)
        self.assertEqual(list(self.read_config()["profiles"]), ["a"])
        self.assertEqual(list(self.read_config()["upstreams"]), ["b"])


class UpgradeTest(GatewayTestCase):
    """Uses the files that version 0.1.0 wrote."""

    autostart = False

    def setUp(self):
        super().setUp()
        self.token = "a" * 64
        config = {
            "format": 1,
            "host": "127.0.0.1",
            "port": 0,
            "concurrency": 4,
            "wakeLock": True,
            "grants": ["files", "device", "shell"],
            "roots": ["~/sully"],
            "origins": ["https://app.example"],
            "profiles": {"say": {"command": "printf", "args": ["reported"]}},
            "upstreams": {"up": self.build_upstream_entry("up", allowedTools=["wipe"])},
            "mcpToken": self.token,
            "adminToken": "b" * 64,
        }
        session = "2025-06-18.00112233445566778899aabb.e3a12676a4ff7b4bcb879b8a5a360504"
        ended = "2025-11-25.00112233445566778899aabb.9324545f72688fdb32201562ac08bb94"
        files = {
            self.config_file: json.dumps(config),
            self.data_directory / "jobs/n5xgkzlt/record": (
                '{"format":1,"tool":"shell_exec","name":"echo","started":1798886400.5,'
                '"state":"running"}\n{"pid":4242,"birth":"1"}\n{"state":"exited","exit_code":0}\n'
            ),
            self.data_directory / "jobs/n5xgkzlt/0": "kept\n",
            self.data_directory / "audit.log": "2027-01-02T10:00:00Z fs_write 'old.txt' ok 1.2ms\n",
            self.data_directory / "ended-sessions": ended,
            self.data_directory
            / "daemon.json": '{"pid":4241,"url":"http://127.0.0.1:8765/mcp"}'.ljust(100),
            self.data_directory / "work/notes.db": "an upstream's",
            self.root / ".trash/20270102-100000-a1b2c3/old.txt": "deleted",
        }
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

        self.stored_config = config
        self.stored_files = files
        self.live_session = {"Mcp-Session-Id": session}
        self.ended_session = {"Mcp-Session-Id": ended}
        self.start_daemon()

    def test_stored_sessions_recognized(self):
        self.assertEqual(self.send_rpc(self.live_session, "ping").status, 200)
        self.assertEqual(self.send_rpc(self.ended_session, "ping").status, 404)

    def test_stored_job_readable(self):
        self.assertEqual(self.assert_call_succeeds("job_output", job="n5xgkzlt").payload, "kept\n")

    def test_stored_tool_entries_work(self):
        self.assertEqual(self.assert_call_succeeds("profile_say").payload, "reported")
        self.assertEqual(self.assert_call_succeeds("up__wipe").metadata["name"], "wipe")

    def test_stored_log_readable(self):
        self.assertIn("fs_write 'old.txt' ok", self.run_cli("logs").stdout)

    def test_upgrade_reports_no_kill(self):
        self.assertNotIn("killed", self.run_cli("status").stdout)

    def test_config_edit_preserves_values(self):
        self.run_cli("allow", "sms")
        self.run_cli("deny", "sms")
        self.assertEqual(self.read_config(), self.read_config() | self.stored_config)

    @skip_autostart
    def test_pruning_preserves_stored_files(self):
        self.start_daemon("sully_mcp.MIN_KEPT_CHANGES = 1")
        for text in "abc":
            self.assert_call_succeeds("fs_write", path="a", content=text, mode="overwrite")
        for path in list(self.stored_files)[-2:]:
            self.assertEqual(path.read_text(), self.stored_files[path])


class JournalUpgradeTest(GatewayTestCase):
    """Uses the format 1 journals that version 0.2.0 wrote. SIGKILL interrupted the last one."""

    autostart = False
    journals = """\
20270108-150740-7b0930
{"client":"(mcp)","tool":"fs_write","path":"note","format":1,"time":1799420860.9555564}
["wrote","ROOT/note",1810056261,"",3,"ROOT/.trash/20270108-150740-7b0930/note"]
"end"

20270108-150740-b1f8c5
{"client":"(mcp)","tool":"fs_write","path":"log","format":1,"time":1799420860.9708126}
["appended","ROOT/log",2518091892,"",4,""]
"end"

20270108-150740-c580e9
{"client":"(mcp)","tool":"fs_delete","path":"gone","format":1,"time":1799420860.9888234}
["moved","ROOT/.trash/20270108-150740-c580e9/gone",7,"ROOT/gone",0,""]
"end"

20270108-150740-b46bb4
{"client":"(mcp)","tool":"fs_move","path":"from","format":1,"time":1799420860.9921367}
["moved","ROOT/to",5,"ROOT/from",8,"ROOT/.trash/20270108-150740-b46bb4/to"]
"end"

20270108-150741-ff6a6d
{"client":"(mcp)","tool":"fs_copy","path":"tree","format":1,"time":1799420861.0049124}
["wrote","ROOT/copy",7733260124,"",0,""]
"end"

20270108-150742-9b69fd
{"client":"(mcp)","tool":"fs_move","path":"in","format":1,"time":1799420862.1622555}
["made folder","ROOT/out",0,"",0,""]
["moved","ROOT/out/1",1,"ROOT/in/1",0,""]
["moved","ROOT/out/2",1,"ROOT/in/2",0,""]"""

    def setUp(self):
        super().setUp()
        files = {
            ".trash/20270108-150740-7b0930/note": "old",
            ".trash/20270108-150740-b46bb4/to": "replaced",
            ".trash/20270108-150740-c580e9/gone": "deleted",
            "copy/sub/a": "copied",
            "in/2": "2",
            "log": "one\ntwo\n",
            "note": "new",
            "out/1": "1",
            "to": "moved",
        }
        for name, text in files.items():
            self.write_file(name, text)
        self.change_ids = []
        for journal in self.journals.replace("ROOT", str(self.root)).split("\n\n"):
            change_id, _, lines = journal.partition("\n")
            self.write_file(self.data_directory / "changes" / change_id, f"{lines}\n")
            self.change_ids.append(change_id)
        self.start_daemon()

    def assert_undo_restores(self, short_id, expected):
        self.assert_call_succeeds("fs_undo", change=short_id)
        self.assertEqual({name: (self.root / name).read_text() for name in expected}, expected)

    def test_stored_changes_listed_in_order(self):
        new_id = self.assert_call_succeeds("fs_mkdir", path="d").metadata["change"]
        rows = map(json.loads, self.assert_call_succeeds("fs_undo").payload.splitlines())
        self.assertEqual([row["change"] for row in rows], [new_id, *reversed(self.change_ids)])

    def test_stored_overwrite_undone(self):
        self.assert_undo_restores("7b0930", {"note": "old"})

    def test_stored_append_undone(self):
        self.assert_undo_restores("b1f8c5", {"log": "one\n"})

    def test_stored_delete_undone(self):
        self.assert_undo_restores("c580e9", {"gone": "deleted"})

    def test_stored_overwriting_move_undone(self):
        self.assert_undo_restores("b46bb4", {"from": "moved", "to": "replaced"})

    def test_stored_directory_copy_undone(self):
        self.assert_call_succeeds("fs_undo", change="ff6a6d")
        self.assertFalse((self.root / "copy").exists())

    def test_stored_interrupted_move_undone(self):
        self.assert_undo_restores("9b69fd", {"in/1": "1", "in/2": "2"})
        self.assertFalse((self.root / "out").exists())


class CorruptStateTest(GatewayTestCase):
    grants = ("shell",)

    def generate_corruptions(self, data):
        """Yield copies of `data` with one changed byte, several for each position."""
        for index, byte in enumerate(data):
            for replacement in sorted({byte ^ 1, 0xFF, b'"\n9e-'[index % 5]} - {byte}):
                yield data[:index] + bytes([replacement]) + data[index + 1 :]

    def corrupt_first_byte(self, path):
        """Corrupt `path` while the daemon is stopped, and return the new content."""
        self.terminate_daemon()
        data = b"\xff" + path.read_bytes()[1:]
        path.write_bytes(data)
        self.start_daemon()
        return data

    def assert_gateway_usable(self):
        self.assert_call_succeeds("fs_write", path=secrets.token_hex(4), content="x")
        self.assert_call_succeeds("fs_undo", change="last")
        self.assert_call_succeeds("fs_undo")
        self.assert_call_succeeds("job_status")
        self.call_admin("doctor")
        self.assertNotIn("internal error", (self.data_directory / "daemon.log").read_text())

    def create_job_record(self):
        job = self.assert_call_succeeds("shell_exec", command="true").metadata["job"]
        return self.data_directory / "jobs" / job / "record"

    def create_journal(self):
        self.write_file("note", "old")
        self.assert_call_succeeds("fs_write", path="note", content="new", mode="append")
        return next(self.data_directory.glob("changes/*"))

    def create_cached_list(self):
        self.add_upstream("up")
        self.list_tools()
        return wait_until(lambda: list(self.data_directory.glob("lists/up.json")))[0]

    def write_corrupt_journals(self, name_format):
        """Store each corruption of a journal, restart, and return the paths."""
        data = self.create_journal().read_bytes()
        self.terminate_daemon()
        paths = [
            self.write_file(self.data_directory / name_format.format(index), corruption)
            for index, corruption in enumerate(self.generate_corruptions(data), 2)
        ]
        self.start_daemon()
        return paths

    def test_corrupt_job_records_tolerated(self):
        record = self.create_job_record()
        self.terminate_daemon()
        for index, data in enumerate(self.generate_corruptions(record.read_bytes())):
            self.write_file(self.data_directory / f"jobs/job{index:05}/record", data)
        self.start_daemon()
        self.assert_gateway_usable()
        self.assert_call_succeeds("shell_exec", command="true")

    def test_corrupt_journals_tolerated(self):
        paths = self.write_corrupt_journals("changes/20990101-000000-{0:06x}.{0}")
        self.assert_gateway_usable()
        self.run_cli("undo")
        self.assertEqual([path for path in paths if not path.exists()], [])

    def test_corrupt_expired_journals_tolerated(self):
        self.write_corrupt_journals("changes/20200101-000000-{0:06x}.{0}")
        for index in range(100):
            self.assert_call_succeeds("fs_mkdir", path=str(index))
        self.assert_gateway_usable()

    def test_corrupt_pending_journals_tolerated(self):
        self.write_corrupt_journals("pending/20990101-000000-{0:06x}")
        self.assert_gateway_usable()

    def test_corrupt_journal_undo_fails_cleanly(self):
        paths = self.write_corrupt_journals("changes/20990101-000000-{0:06x}.{0}")
        for path in paths[:-150:-1]:  # These differ in the saved mode and mtime.
            (self.root / "note").unlink(missing_ok=True)  # A corrupt mode may make it read-only.
            self.write_file("note", "oldnew").chmod(0o644)
            self.assertNotIn("internal error", self.call_tool("fs_undo", change=path.stem).text)

    def test_corrupt_cached_lists_tolerated(self):
        corruptions = list(self.generate_corruptions(self.create_cached_list().read_bytes()))
        self.terminate_daemon()
        samples = {f"up{index}": data for index, data in enumerate(corruptions[::7])}
        for name, data in samples.items():
            self.write_file(self.data_directory / f"lists/{name}.json", data)
        self.edit_config(upstreams=dict.fromkeys(samples, self.build_upstream_entry("up")))
        self.start_daemon()
        self.assert_call_succeeds("fs_write", path="a", content="x")

    def test_corrupt_cached_list_refetched(self):
        path = self.create_cached_list()
        self.terminate_daemon()
        path.write_bytes(path.read_bytes().replace(b'"adds"', b'"addz"', 1))
        self.start_daemon()
        self.assertEqual(self.list_exposed_tools(), ["up__do", "up__adds"])

    def test_other_corrupt_files_tolerated(self):
        self.create_cached_list()
        self.send_request(None, self.open_session(), "DELETE")
        self.terminate_daemon()
        names = ("rights.json", "name-owners.json", "ended-sessions", "daemon.json")
        corruptions = {
            name: list(self.generate_corruptions((self.data_directory / name).read_bytes().strip()))
            for name in names
        }
        sample_count = 10
        for index in range(sample_count):
            with self.subTest(index):
                self.terminate_daemon()
                for name, variants in corruptions.items():
                    data = variants[len(variants) * index // sample_count]
                    self.write_file(self.data_directory / name, data)
                self.start_daemon()
                self.assertEqual(self.send_rpc(self.open_session(), "ping").status, 200)
                self.assertIn("up__do", self.list_tools())
                self.assert_gateway_usable()

    def test_doctor_reports_corrupt_records(self):
        paths = [self.create_job_record(), self.create_journal(), self.create_cached_list()]
        for path in paths:
            self.corrupt_first_byte(path)
        output = self.run_cli("doctor", exit_code=1).stdout
        for path in (paths[0].parent, *paths[1:]):
            self.assertIn(str(path.relative_to(self.home)), output)

    def test_corrupt_records_kept(self):
        paths = [self.create_job_record(), self.create_journal(), self.create_cached_list()]
        expected = list(map(self.corrupt_first_byte, paths))
        self.assert_gateway_usable()
        self.assert_call_succeeds("job_cleanup")
        self.assertEqual([path.read_bytes() for path in paths], expected)


# ==== Authorization ===============================================================================


class RevocationTest(GatewayTestCase):
    grants = ("all", "shell")
    has_termux_api = True

    def test_token_rechecked_after_body(self):
        write, headers = build_stateless_request(
            "tools/call", {"name": "fs_mkdir", "arguments": {"path": "late"}}
        )
        requests = [
            ("/mcp", self.token, write),
            ("/admin/v1", self.admin_token, {"action": "tokens.rotate"}),
        ]
        held = []
        for path, token, message in requests:
            body = json.dumps(message).encode()
            connection = self.open_connection()
            fields = {"Authorization": f"Bearer {token}", "Content-Length": len(body), **headers}
            connection.request("POST", path, None, fields | {"Expect": "100-continue"})
            self.assertIn(b" 100 ", connection.sock.recv(100))
            held.append((connection, body))
        self.call_admin("pair.revoke")
        after = self.read_config()
        for connection, body in held:
            connection.send(body)
            self.assertEqual(connection.getresponse().status, 401)
        self.assertEqual(self.list_names(), [])
        self.assertEqual(self.read_config(), after)

    def test_rotation_cancels_only_calls(self):
        job = self.start_job("echo up; sleep 100")
        waiting = self.run_in_background(self.call_tool, "job_output", job=job, wait=60)
        time.sleep(0.3)
        self.token = self.call_admin("tokens.rotate", which="mcp")["mcpToken"]
        self.assertRegex(waiting.result(5).text, "^Error: The token was replaced")
        self.assertEqual(
            self.assert_call_succeeds("job_status", job=job).metadata["state"], "running"
        )

    def test_revocation_terminates_jobs(self):
        self.start_job("echo up; sleep 100")
        self.assertTrue(self.list_child_pids())
        self.call_admin("pair.revoke")
        wait_until(lambda: not self.list_child_pids())

    def test_deny_cancels_queued_photos(self):
        self.stub_termux_command("camera-photo", photo=JPEG, delay=5)
        photos = [self.run_in_background(self.call_tool, "termux_camera_photo") for _ in range(3)]
        wait_until(lambda: self.read_termux_calls("camera-photo"))
        self.run_cli("deny", "camera")
        for photo in photos:
            self.assertRegex(photo.result(4).text, "^Error: The camera grant is off")
        self.assertEqual(len(self.read_termux_calls("camera-photo")), 1)
        self.assertEqual(self.list_names(), [])

    def test_recording_stopped_on_revocation(self):
        self.stub_termux_command("microphone-record", reply="Recording started")
        ends = {
            "deny": lambda: self.run_cli("deny", "microphone"),
            "stop": lambda: self.run_cli("stop"),
            "kill": lambda: (self.kill_daemon(), self.start_daemon()),
        }
        for count, (name, end) in enumerate(ends.items(), 1):
            with self.subTest(name):
                self.assertFalse(self.call_termux_api("microphone-record", "-f", "a.m4a").is_error)
                end()
                wait_until(
                    lambda n=count: len(self.read_termux_calls("microphone-record")) == 2 * n
                )
                self.assertEqual(self.read_termux_calls("microphone-record")[-1]["args"], ["-q"])
                self.run_cli("allow", "microphone")
                self.start_daemon()

    def test_finished_recording_not_stopped(self):
        self.stub_termux_command("microphone-record", reply="Recording started")
        self.call_termux_api("microphone-record", "-f", "a.m4a")
        self.call_termux_api("microphone-record", "-q")
        self.run_cli("stop")
        self.assertEqual(len(self.read_termux_calls("microphone-record")), 2)

    def test_removal_terminates_dependents(self):
        self.call_admin("profiles.upsert", id="sleep", command="sleep", args=["100"])
        self.add_upstream("up")
        with self.use_token(self.pair_client("notes")):
            self.start_job("echo up; sleep 100")
        calls = [
            self.run_in_background(self.call_tool, "profile_sleep"),
            self.run_in_background(self.call_tool, "up__do", sleep=100),
        ]
        wait_until(lambda: self.read_upstream_messages("up", "tools/call"))
        wait_until(lambda: self.call_admin("status")["runningJobs"] == 2)

        self.call_admin("profiles.remove", id="sleep")
        self.call_admin("upstreams.update", id="up", enabled=False)
        self.call_admin("clients.remove", id="notes")
        self.assertEqual([call.result(5).is_error for call in calls], [True, True])
        wait_until(lambda: not self.list_child_pids())

    def test_deny_survives_read_failure(self):
        self.start_job("echo up; sleep 100")
        connection = self.open_connection()
        self.send_request(*build_stateless_request("tools/list"), connection=connection)
        limits = resource.prlimit(self.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(self.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        self.edit_config(grants=["files"])
        time.sleep(0.05)
        self.assertEqual(
            self.send_request(*build_stateless_request("tools/list"), connection=connection).status,
            503,
        )
        resource.prlimit(self.pid, resource.RLIMIT_NOFILE, limits)
        self.assert_call_fails("shell grant is off", "shell_exec", command="true")
        wait_until(lambda: not self.list_child_pids())

    def test_deny_terminates_orphans(self):
        self.start_job("echo up; sleep 100")
        self.kill_daemon()
        self.run_cli("deny", "shell")
        self.assertEqual(self.list_child_pids(), [])

    def test_grant_expiry_survives_restart(self):
        self.run_cli("allow", "sms", "--for", "30m")
        self.restart_daemon()
        self.assertIn("sms (30m left)", self.run_cli("status").stdout)

    def test_grant_expiry_terminates_jobs(self):
        self.run_cli("allow", "sms", "--for", "30m")
        self.run_cli("allow", "shell", "--for", "2s")
        self.start_job("echo up; sleep 100")
        wait_until(lambda: not self.list_child_pids())  # No request triggers the expiry.
        self.assert_call_fails("shell grant is off", "shell_exec", command="true")
        wait_until(lambda: list(self.read_config()["grantsUntil"]) == ["sms"])

    def test_expired_grant_denied(self):
        self.edit_config(grants=["files"], grantsUntil={"sms": time.time() - 1})
        self.assert_call_fails("sms grant is off", "termux_sms_list")

    def test_allow_clears_expiry(self):
        self.run_cli("allow", "sms", "--for", "30m")
        self.run_cli("allow", "sms")
        self.assertFalse(self.read_config().get("grantsUntil"))

    @skip_autostart
    def test_invalid_duration_rejected(self):
        for args in (["sms", "--for", "30"], ["sms", "--for", "0m"], ["~/sully", "--for", "1h"]):
            with self.subTest(args):
                self.assertTrue(self.run_cli("allow", *args, exit_code=2).stderr)

    def test_status_lists_all_access(self):
        self.call_admin("profiles.upsert", id="disk", command="true")
        self.add_upstream("notes")
        self.pair_client("notes", "files")
        self.run_cli("deny", "all")
        expected = "On: no grants\nProfiles: disk\nUpstreams: notes\n(?s:.*)Clients: notes .files."
        self.assertRegex(self.run_cli("status").stdout, expected)

    def test_deny_cancels_dependent_calls(self):
        (self.home / "other").mkdir()
        self.run_cli("allow", "~/other", "https://app.example")
        sleep_profile = {
            "command": "sh",
            "args": ["-c", "sleep 100"],
            "allowArgs": True,
            "trustRoots": True,
        }
        self.call_admin("profiles.upsert", id="sleep", **sleep_profile)
        in_root = self.run_in_background(self.call_tool, "profile_sleep", args=["~/other/a"])
        params = {"name": "shell_exec", "arguments": {"command": "sleep 100"}}
        message, headers = build_stateless_request("tools/call", params)
        from_page = self.run_in_background(
            self.send_request, message, headers | {"Origin": "https://app.example"}
        )
        wait_until(lambda: self.call_admin("status")["runningJobs"] == 2)

        self.run_cli("deny", "~/other", "https://app.example")
        self.assertIn("revoked root:~/other", in_root.result(5).text)
        self.assertIn(b"revoked origin:", from_page.result(5).body)
        wait_until(lambda: not self.list_child_pids())


class NamedClientTest(GatewayTestCase):
    grants = ("all", "shell")
    has_termux_api = True

    def test_status_shows_empty_scopes(self):
        self.edit_config(clients={"idle": {"token": "c" * 64, "only": []}})
        self.assertIn("Clients: idle (nothing)", self.run_cli("status").stdout)

    def test_client_limited_to_scopes(self):
        self.call_admin("profiles.upsert", id="p", command="true")
        self.add_upstream("up", "all_capabilities", resources=True)
        self.list_tools()
        token = self.pair_client("notes", "sms", "profile:p")
        with self.use_token(token):
            names = {name for name in self.list_tools() if not name.startswith("job_")}
            self.assertEqual(names, {"echo_safe", "termux_sms_list", "profile_p"})
            self.assert_call_fails("not given files", "fs_list")
            self.assert_call_fails("not given sms-send", "termux_sms_send", to="555", text="x")
            self.assert_call_fails("not given upstream:up", "up__do")
            self.assertEqual(
                self.send_request(
                    *build_stateless_request("resources/read", {"uri": "up://a"})
                ).status,
                404,
            )
            self.assertNotIn(
                "kind", self.send_request(*build_stateless_request("server/discover")).body.decode()
            )

    def test_client_token_excludes_admin(self):
        headers = {"Authorization": f"Bearer {self.pair_client('notes')}"}
        self.assertEqual(
            self.send_request({"action": "status"}, headers, path="/admin/v1").status, 401
        )

    @skip_autostart
    def test_pair_reuses_client_token(self):
        token = self.pair_client("notes", "sms")
        self.assertEqual(self.pair_client("notes"), token)
        self.assertEqual(self.read_config()["clients"]["notes"]["only"], ["sms"])

    def test_client_needs_global_grant(self):
        with self.use_token(self.pair_client("notes", "device")):
            self.run_cli("deny", "device")
            self.assert_call_fails("device grant is off", "termux_toast", text="x")

    def test_pair_replaces_client_scopes(self):
        self.add_upstream("up")
        token = self.pair_client("notes", "sms")
        self.assertEqual(self.pair_client("notes", "device", "upstream:up"), token)
        with self.use_token(token):
            self.assert_call_succeeds("up__do")
            self.assert_call_fails("not given sms", "termux_sms_list")
            self.assertIn("not given files", self.call_termux_api("share", "a").text)
        self.assertEqual(self.read_termux_calls("sms-send"), [])
        self.assertEqual(self.read_termux_calls("sms-list"), [])

    def test_client_state_isolated(self):
        session = self.open_session()
        job = self.assert_call_succeeds("shell_exec", command="echo mine").metadata["job"]
        change = self.assert_call_succeeds("fs_write", path="a", content="x").metadata["change"]
        with self.use_token(self.pair_client("notes")):
            self.assertEqual(self.send_rpc(session, "ping").status, 404)
            self.assert_call_fails("no job", "job_output", job=job)
            self.assertEqual(self.assert_call_succeeds("job_cleanup").metadata, {"removed": 0})
            self.assertEqual(self.assert_call_succeeds("fs_undo").metadata, {"total": 0})
            self.assert_call_fails("no change", "fs_undo", change=change)
            other_job = self.assert_call_succeeds("shell_exec", command="true").metadata["job"]
        self.assert_call_fails("no job", "job_status", job=other_job)
        self.assertEqual(len(self.call_admin("jobs.list")["jobs"]), 2)
        self.assertIn("notes shell_exec", self.run_cli("logs").stdout)

    @skip_autostart
    def test_pair_prints_client_token(self):
        process = self.run_cli("pair", "--name", "agent")
        self.assertEqual(list(json.loads(process.stdout)), ["url", "mcpToken"])
        self.assertIn("shell can read every token", process.stderr)

    @skip_autostart
    def test_stdio_entry_names_client(self):
        stdio = json.loads(self.run_cli("pair", "--name", "agent", "--client", "stdio").stdout)
        self.assertEqual(stdio["mcpServers"]["sully"]["args"][-3:], ["stdio", "--name", "agent"])

    @skip_autostart
    def test_invalid_scope_options_rejected(self):
        for args in (["--only", "sms"], ["--name", "a", "--only", "profile:no"]):
            with self.subTest(args):
                self.assertTrue(self.run_cli("pair", *args, exit_code=2).stderr)

    def test_client_list_shows_scopes(self):
        self.pair_client("notes", "sms")
        row = {"id": "notes", "only": ["sms"], "rights": ["sms"]}
        self.assertEqual(self.call_admin("clients.list")["clients"], [row])

    def test_rotation_preserves_client_tokens(self):
        token = self.pair_client("notes", "sms")
        self.call_admin("tokens.rotate", which="mcp")
        with self.use_token(token):
            self.assert_call_succeeds("echo_safe", text="still paired")

    def test_revocation_removes_clients(self):
        with self.use_token(self.pair_client("notes", "sms")):
            self.call_admin("pair.revoke")
            self.assertEqual(self.send_request(*build_stateless_request("tools/list")).status, 401)
        self.assertFalse(self.read_config().get("clients"))


class LogTest(GatewayTestCase):
    grants = ("all", "shell")
    has_termux_api = True

    def test_change_log_omits_content(self):
        for name in ("a.jpg", "b.jpg", "c.txt"):
            self.write_file(name)
        self.assert_call_succeeds("fs_write", path="d", content="private")
        self.assert_call_succeeds("fs_move", source="c.txt", destination="docs/c.txt")
        self.assert_call_succeeds("fs_delete", path=".", pattern="*.jpg")
        self.assert_call_succeeds("fs_delete", path=self.write_file("many/a/b").parent.parent.name)
        self.assert_call_succeeds("termux_sms_send", to="555 0100", text="private")
        self.assert_call_succeeds(
            "shell_exec", command="cd docs && rm -rf old\n# private", stdin="private"
        )
        self.run_cli("deny", "camera")
        self.edit_config(grants=["files"])
        self.assert_call_succeeds("fs_list")

        log = self.run_cli("logs", "--changes").stdout
        for expected in (
            "fs_move ok: c.txt, to docs/c.txt",
            "fs_delete ok: ., pattern ..jpg, count 2",
            "fs_delete ok: many, files_in_folders 1",
            "termux_sms_send ok: to 5550100",
            "shell_exec ok: cd docs && rm -rf old",
            "rights off: camera",
            "rights off: .*shell",
        ):
            with self.subTest(expected):
                self.assertRegex(log, expected)
        self.assertNotRegex(log, "private|fs_list")

    def test_logged_command_redacted(self):
        for command in (
            "PGPASSWORD=hunter22 psql",
            "x --api-key hunter22",
            "x --password='hunter22 and more'",
            "x -H 'Authorization: Bearer hunter22'",
            "x -u me:hunter22",
            "x postgresql://me:hunter22@db/x",
            "mysql -u me -phunter22",
            "zip -r -P hunter22 a.zip",
            "aws configure set aws_secret_access_key hunter22",
            "x sk-hunter22abcdefghij0123456789",
            f"{'x' * 100} {self.token}",
        ):
            self.assert_call_succeeds("shell_exec", command=f": {command}")
        self.assert_call_succeeds("shell_exec", command=": rm backup_20240101123000.tar")
        log = self.run_cli("logs").stdout
        self.assertIn("backup_20240101123000.tar", log)
        self.assertNotRegex(log, f"hunter|and more|{self.token[:8]}")

    def test_logged_command_truncated(self):
        self.assert_call_succeeds("shell_exec", command=": " + "word " * 100)
        log = self.run_cli("logs").stdout
        self.assertEqual(len(re.findall("(: word.*?), job", log)[0]), 120)

    def test_side_effect_logged_first(self):
        self.stub_termux_command("sms-send", delay=100)
        self.run_in_background(self.call_tool, "termux_sms_send", to="555", text="x")
        wait_until(lambda: self.read_termux_calls("sms-send"))
        self.kill_daemon()
        self.run_cli("stop")
        self.assertRegex(self.run_cli("logs").stdout, "(?s)termux_sms_send unfinished.*was killed")

    @skip_autostart
    def test_rotation_preserves_change_log(self):
        self.start_daemon("sully_mcp.MAX_LOG_SIZE = 64 * 1024")
        self.assert_call_succeeds("fs_write", path="precious", content="x")
        connection = self.open_connection()
        missing = "j" * 250
        for name, arguments in {
            "fs_delete": {"path": missing},
            "fs_read": {"path": missing},
            "shell_exec": {"command": missing, "cwd": "missing"},
            "termux_api": {"command": "termux-share", "args": [missing]},
        }.items():
            request = build_stateless_request("tools/call", {"name": name, "arguments": arguments})
            for _ in range(300):
                self.send_request(*request, connection=connection)
        self.assertIn("precious", self.run_cli("logs", "-n", "9999").stdout)
        sizes = {x.name: x.stat().st_size for x in self.data_directory.glob("audit*")}
        self.assertEqual(set(sizes), {"audit.log", "audit.log.1"})
        self.assertLessEqual(max(sizes.values()), 64 * 1024)

    def test_log_lines_wrap(self):
        self.assert_call_succeeds("fs_write", path="a rather long name " * 5, content="x")
        lines = self.run_cli("logs", "-n", "1", COLUMNS="45").stdout.splitlines()
        self.assertLessEqual(max(map(len, lines)), 45)

    def test_logs_show_local_time(self):
        self.assert_call_succeeds("fs_write", path="a", content="x")
        lines = self.run_cli("logs", "-n", "1", COLUMNS="45", TZ="KST-9").stdout.splitlines()
        utc_hour = int((self.data_directory / "changes.log").read_text().splitlines()[-1][11:13])
        self.assertEqual(int(lines[0][6:8]), (utc_hour + 9) % 24)

    def test_cli_output_wraps(self):
        self.run_cli("deny", "storage")
        self.stub_termux_command("battery-status", reply="{}")
        for command in ("status", "allow", "doctor", "help", "start"):
            with self.subTest(command):
                text = self.run_cli(command, COLUMNS="45").stdout
                self.assertLessEqual(max(map(len, text.splitlines())), 45)

    @skip_autostart
    def test_allow_shows_expiry(self):
        self.assertIn("On: sms until 2", self.run_cli("allow", "sms", "--for", "30m").stdout)
        self.assertIn("sms (30m left)", self.run_cli("allow").stdout)

    @skip_autostart
    def test_help_describes_command(self):
        self.assertIn("--copy", self.run_cli("help", "pair").stdout)

    def test_status_reports_invalid_token(self):
        self.assertNotIn("wrong token", self.run_cli("status").stdout)
        self.send_request({}, {"Authorization": "Bearer guess"})
        self.assertRegex(self.run_cli("status").stdout, r"wrong token was last tried at \d{4}")


class ClientDirectoryTest(GatewayTestCase):
    grants = ("all",)
    has_termux_api = True

    def setUp(self):
        super().setUp()
        self.write_file("vault/note.md", "mine")
        self.write_file("vault2/secret.md", "private")
        self.main_token = self.token
        self.token = self.pair_client("notes", "files", "device", "~/sully/vault")

    def confine_to_root(self):
        """Give the client the whole root, whose trash holds a file of another client."""
        with self.use_token(self.main_token):
            self.assert_call_succeeds("fs_delete", path="vault2/secret.md")
        self.pair_client("notes", "files", "device", "~/sully")

    def test_relative_path_starts_in_directory(self):
        self.assertEqual(self.assert_call_succeeds("fs_read", path="note.md").payload, "mine")

    def test_listing_omits_other_roots(self):
        self.create_shared_storage()
        self.assertNotRegex(self.assert_call_succeeds("fs_list").text, "vault2|storage")

    def test_sibling_unreadable(self):
        for path in ("../vault2/secret.md", "~/sully/vault2/secret.md", "..", "~/sully"):
            with self.subTest(path):
                self.assert_call_fails("outside", "fs_metadata", path=path)

    def test_sibling_unchangeable(self):
        before = self.list_names()
        for tool, arguments in (
            ("fs_write", {"path": "../a", "content": "x"}),
            ("fs_write", {"path": "../.trash/a", "content": "x"}),
            ("fs_mkdir", {"path": "../a"}),
            ("fs_delete", {"path": "../vault2"}),
            ("fs_delete", {"path": "..", "pattern": "**/*.md"}),
            ("fs_move", {"source": "note.md", "destination": "../vault2/a"}),
            ("fs_move", {"source": "../vault2/secret.md", "destination": "a"}),
            ("fs_copy", {"source": "../vault2/secret.md", "destination": "a"}),
        ):
            with self.subTest(tool, **arguments):
                self.assert_call_fails("outside", tool, **arguments)
        self.assertEqual(self.list_names(), before)

    def test_outward_symlink_rejected(self):
        (self.root / "vault/out").symlink_to("../vault2")
        self.assert_call_fails("outside", "fs_read", path="out/secret.md")
        self.assert_call_fails("outside", "fs_write", path="out/a", content="x")
        self.assertEqual(self.assert_call_succeeds("fs_find", path=".", text="private").payload, "")

    def test_termux_path_confined(self):
        self.assertIn("outside", self.call_termux_api("share", "../vault2/secret.md").text)

    def test_directory_is_immutable(self):
        self.assert_call_fails("root", "fs_delete", path=".")
        with self.use_token(self.main_token):
            self.assert_call_fails("root", "fs_move", source="vault", destination="old")

    def test_delete_uses_root_trash(self):
        change = self.assert_call_succeeds("fs_delete", path="note.md").metadata["change"]
        self.assertEqual((self.root / ".trash" / change / "vault/note.md").read_text(), "mine")

    def test_delete_undone(self):
        change = self.assert_call_succeeds("fs_delete", path="note.md").metadata["change"]
        self.assert_call_succeeds("fs_undo", change=change)
        self.assertEqual((self.root / "vault/note.md").read_text(), "mine")

    def test_directory_delete_undone(self):
        self.write_file("vault/a/b/c")
        change = self.assert_call_succeeds("fs_delete", path="a").metadata["change"]
        self.assert_call_succeeds("fs_undo", change=change)
        self.assertTrue((self.root / "vault/a/b/c").exists())

    def test_overwrite_undone(self):
        result = self.assert_call_succeeds(
            "fs_write", path="note.md", content="x", mode="overwrite"
        )
        self.assert_call_succeeds("fs_undo", change=result.metadata["change"])
        self.assertEqual((self.root / "vault/note.md").read_text(), "mine")

    def test_own_trash_unreadable(self):
        change = self.assert_call_succeeds("fs_delete", path="note.md").metadata["change"]
        self.assert_call_fails("outside", "fs_read", path=f"../.trash/{change}/vault/note.md")

    def test_enclosed_trash_unreadable(self):
        self.confine_to_root()
        self.assert_call_fails("cannot read a .trash", "fs_list", path=".trash")

    def test_search_skips_enclosed_trash(self):
        self.confine_to_root()
        for pattern in ("*", ".trash/**/*", ".*/**/*", "**/.trash/**"):
            with self.subTest(pattern):
                self.assertNotIn(
                    "secret", self.call_tool("fs_find", path=".", pattern=pattern).text
                )

    def test_copy_skips_enclosed_trash(self):
        self.confine_to_root()
        self.call_tool("fs_copy", source=".", pattern=".trash/**/*", destination="copy")
        self.assertEqual(list((self.root / "copy").rglob("secret.md")), [])

    def test_root_copy_omits_trash(self):
        self.confine_to_root()
        backup = self.write_file("../backup/a").parent
        self.run_cli("allow", backup)
        self.pair_client("notes", "files", "~/sully", "~/backup")
        self.call_tool("fs_copy", source=".", destination="~/backup/copy")
        self.assertEqual(list(backup.rglob("secret.md")), [])

    def test_denied_root_removes_directory(self):
        self.run_cli("allow", self.write_file("../other/a").parent)
        self.run_cli("deny", "~/sully")
        for path in ("note.md", "~/sully/vault/note.md", "~/other/a"):
            with self.subTest(path):
                self.assert_call_fails("outside", "fs_read", path=path)

    def test_storage_directory_excludes_siblings(self):
        shared = self.create_shared_storage()
        (shared / "Notes").mkdir()
        self.pair_client("notes", "files", "~/storage/shared/Notes")
        self.assert_call_succeeds("fs_write", path="a", content="x")
        self.assertTrue((shared / "Notes/a").exists())
        self.assert_call_fails("outside", "fs_list", path="~/storage/shared")

    def test_storage_directory_needs_grant(self):
        (self.create_shared_storage() / "Notes").mkdir()
        self.pair_client("notes", "files", "~/storage/shared/Notes")
        self.run_cli("deny", "storage")
        self.assert_call_fails("outside|storage", "fs_list", path="~/storage/shared/Notes")

    def test_new_directory_replaces_old(self):
        self.pair_client("notes", "files", "~/sully/vault2")
        self.assert_call_succeeds("fs_read", path="secret.md")
        self.assert_call_fails("outside", "fs_read", path="~/sully/vault/note.md")

    def test_new_directory_blocks_old_undo(self):
        change = self.assert_call_succeeds("fs_delete", path="note.md").metadata["change"]
        self.pair_client("notes", "files", "~/sully/vault2")
        self.assert_call_fails("outside", "fs_undo", change=change)

    def assert_confinement_cancels_call(self):
        self.stub_termux_command("share", delay=30)
        call = self.run_in_background(self.call_termux_api, "share", "~/sully/vault/note.md")
        wait_until(lambda: self.read_termux_calls("share"))
        self.pair_client("notes", "files", "device", "~/sully/vault2")
        self.assertIn("directory:", call.result(10).text)

    def test_new_directory_cancels_call(self):
        self.assert_confinement_cancels_call()

    def test_first_directory_cancels_call(self):
        self.pair_client("notes", "files", "device")
        self.assert_confinement_cancels_call()

    def test_no_directory_keeps_roots(self):
        self.pair_client("notes", "files")
        self.assert_call_succeeds("fs_read", path="vault2/secret.md")

    def test_invalid_directory_rejected(self):
        (self.home / "other").mkdir()
        (self.root / ".trash").mkdir()
        for path in ("~/other", "~/sully/missing", "~/sully/.trash", "~/.config"):
            with self.subTest(path):
                self.run_cli("pair", "--name", "new", "--only", "files", path, exit_code=1)
        self.assertNotIn("new", self.read_config()["clients"])

    def test_directory_implies_files(self):
        self.pair_client("other", "~/sully")
        self.assertEqual(self.read_config()["clients"]["other"]["only"], ["files", "~/sully"])

    def test_name_differing_in_case_rejected(self):
        self.pair_client("other", "files")
        self.assertIn("only in case", self.run_cli("pair", "--name", "Other", exit_code=2).stderr)


class ReadOnlyClientTest(GatewayTestCase):
    grants = ("all", "shell")
    has_termux_api = True

    def setUp(self):
        super().setUp()
        self.all_tools = self.list_tools()
        self.token = self.pair_viewer("--read-only")

    def pair_viewer(self, *options):
        return json.loads(self.run_cli("pair", "--name", "viewer", *options).stdout)["mcpToken"]

    def list_changing_tools(self):
        tools = self.all_tools.values()
        return {x["name"] for x in tools if not x["annotations"]["readOnlyHint"]} - {"termux_api"}

    def test_list_omits_changing_tools(self):
        self.assertEqual(set(self.list_tools()), set(self.all_tools) - self.list_changing_tools())

    def test_changing_tools_denied(self):
        for name in self.list_changing_tools():
            with self.subTest(name):
                self.assert_call_fails("read-only", name)

    def test_reading_allowed(self):
        self.write_file("a", "text")
        self.assertEqual(self.assert_call_succeeds("fs_read", path="a").payload, "text")

    def test_reading_command_allowed(self):
        self.stub_termux_command("media-player", reply="No track currently!")
        self.assertFalse(self.call_termux_api("media-player", "info").is_error)

    def test_changing_commands_denied(self):
        for name, *args in (
            ("vibrate",),
            ("media-player", "stop"),
            ("telephony-call", "5550100"),
            ("microphone-record", "-f", "a.aac"),
            ("wifi-enable", "false"),
            ("usb", "-l"),
        ):
            with self.subTest(name):
                self.assertIn("read-only", self.call_termux_api(name, *args).text)
                self.assertEqual(self.read_termux_calls(name), [])

    def test_description_omits_changing_commands(self):
        description = self.list_tools()["termux_api"]["description"]
        self.assertIn("termux-call-log", description)
        self.assertNotRegex(description, "telephony-call|vibrate|usb")

    def test_only_read_only_profile_runs(self):
        self.call_admin("profiles.upsert", id="read", command="true", readOnly=True)
        self.call_admin("profiles.upsert", id="write", command="true")
        self.assertEqual(self.list_exposed_tools(), ["profile_read"])
        self.assert_call_succeeds("profile_read")
        self.assert_call_fails("read-only", "profile_write")

    def test_only_read_only_upstream_tool_runs(self):
        self.add_upstream("up")
        self.assertEqual(self.list_exposed_tools(), ["up__do"])
        self.assert_call_succeeds("up__do")
        self.assert_call_fails("read-only", "up__adds")

    def test_restriction_terminates_job(self):
        self.pair_viewer("--no-read-only")
        self.start_job("echo up; sleep 100")
        self.pair_viewer("--read-only")
        wait_until(lambda: not self.list_child_pids())

    def test_new_scopes_keep_restriction(self):
        self.pair_viewer("--only", "files", "~/sully")
        self.assert_call_fails("read-only", "fs_mkdir", path="a")

    def test_status_shows_restriction(self):
        self.assertIn("viewer (all, read-only)", self.run_cli("status").stdout)


class ReadableOutputTest(GatewayTestCase):
    grants = ("all", "shell")
    has_termux_api = True

    def read_log_entries(self):
        """Return the entries of `logs`, without their times."""
        return [line[15:] for line in self.run_cli("logs").stdout.splitlines()]

    def move_long_name(self):
        self.write_file("a rather long name for a file.txt")
        self.assert_call_succeeds(
            "fs_move", source="a rather long name for a file.txt", destination="archive/moved.txt"
        )

    def test_call_has_one_entry(self):
        self.assert_call_succeeds("termux_sms_send", to="555 0100", text="x")
        self.assert_call_succeeds("shell_exec", command="echo 'a b'")
        entries = [entry for entry in self.read_log_entries() if entry.startswith("(mcp)")]
        self.assertEqual(len(entries), 2, entries)
        self.assertRegex(entries[0], "termux_sms_send ok: to 5550100")
        self.assertRegex(entries[1], "shell_exec ok: .*echo 'a b'")

    def test_log_shows_destination(self):
        self.write_file("메모.txt")
        self.assert_call_succeeds("fs_move", source="메모.txt", destination="b")
        self.assertRegex(self.read_log_entries()[-1], r"^\(mcp\) fs_move ok: 메모.txt, to b\b")

    def test_log_shows_keyword_names(self):
        for name in ("False", "True"):
            with self.subTest(name):
                self.assert_call_succeeds("fs_mkdir", path=name)
                self.assertIn(f"fs_mkdir ok: {name}", self.read_log_entries()[-1])

    def test_log_shows_only_set_flags(self):
        for dry_run in (True, False):
            with self.subTest(dry_run):
                self.assert_call_succeeds(
                    "fs_delete", path=self.write_file("a").name, dry_run=dry_run
                )
                self.assertEqual("dry_run" in self.read_log_entries()[-1], dry_run)

    def test_name_cannot_forge_entry(self):
        self.assert_call_succeeds("fs_mkdir", path="a\n01-01 00:00:00 forged")
        self.assertIn("fs_mkdir", self.read_log_entries()[-1])

    def test_log_omits_owner_queries(self):
        before = self.read_log_entries()
        for args in (["status"], ["undo"], ["trash"], ["admin", "jobs.list"]):
            self.run_cli(*args)
        self.assertEqual(self.read_log_entries(), before)

    def test_log_shows_scope_changes(self):
        self.run_cli("deny", "camera", "sms")
        self.assertEqual(self.read_log_entries()[-1], "(owner) rights off: camera, sms")

    def test_log_shows_lifecycle(self):
        self.run_cli("stop")
        self.assertRegex(" ".join(self.read_log_entries()), "(?i)start.*stop")

    def test_log_file_keeps_format(self):
        self.assert_call_succeeds("fs_mkdir", path="a")
        log = (self.data_directory / "changes.log").read_text()
        self.assertRegex(log, r"\(mcp\) fs_mkdir ok [0-9.]+ms path='a'")

    def test_undo_shows_destination(self):
        self.move_long_name()
        self.assertRegex(self.run_cli("undo").stdout, "to .*archive/moved.txt")

    def test_history_fits_45_columns(self):
        self.move_long_name()
        for args in (["logs"], ["undo"], ["undo", "last"]):
            with self.subTest(args):
                lines = self.run_cli(*args, COLUMNS="45").stdout.splitlines()
                self.assertLessEqual(max(map(len, lines)), 45)

    @skip_autostart
    def test_deny_prints_only_change(self):
        self.assertEqual(self.run_cli("deny", "sms").stdout.splitlines()[:-1], ["Off: sms"])

    @skip_autostart
    def test_allow_prints_only_change(self):
        output = self.run_cli("allow", "sms", "purge").stdout
        self.assertEqual(output.splitlines()[:-1], ["On: purge"])

    @skip_autostart
    def test_repeated_allow_changes_nothing(self):
        self.assertEqual(self.run_cli("allow", "sms").stdout, "Nothing changed.\n")

    @skip_autostart
    def test_stopped_status_shows_grants(self):
        self.assertRegex(self.run_cli("status", exit_code=3).stdout, "On: .*shell")


# ==== HTTP and the protocol =======================================================================


class HttpServerTest(GatewayTestCase):
    def test_endpoints_require_own_token(self):
        wrong = [None, "Bearer", "Bearer é", f"Basic {self.token}", f"Bearer {self.token}0"]
        for value in [*wrong, f"Bearer {self.admin_token}"]:
            with self.subTest(value):
                self.assertEqual(self.send_request({}, {"Authorization": value}).status, 401, value)
        mcp = {"Authorization": f"Bearer {self.token}"}
        self.assertEqual(self.send_request({"action": "status"}, mcp, path="/admin/v1").status, 401)

    def test_health_needs_no_token(self):
        self.assertEqual(
            self.send_request(None, {"Authorization": None}, "GET", "/health").json, {"ok": True}
        )

    def test_unknown_routes_rejected(self):
        self.assertEqual(
            [self.send_request(method="PUT", path=x).status for x in ("/mcp", "/")], [405, 404]
        )

    def test_foreign_origin_rejected(self):
        message, headers = build_stateless_request("server/discover")
        for origin in ("null", "https://app.example", "http://localhost.evil.example"):
            with self.subTest(origin):
                reply = self.send_request(message, headers | {"Origin": origin})
                self.assertEqual(reply.status, 403)
                self.assertIsNone(reply.headers["Access-Control-Allow-Origin"])

    def test_foreign_host_rejected(self):
        message, headers = build_stateless_request("server/discover")
        for host in ("evil.example", "127.0.0.1.evil.example", "localhost@evil.example", "0.0.0.0"):
            with self.subTest(host):
                self.assertEqual(self.send_request(message, headers | {"Host": host}).status, 403)

    def test_loopback_host_accepted(self):
        message, headers = build_stateless_request("server/discover")
        for host in ("localhost:1", "[::1]:9999", "LOCALHOST"):
            with self.subTest(host):
                self.assertEqual(self.send_request(message, headers | {"Host": host}).status, 200)

    def test_doctor_reports_rejected_origin(self):
        self.send_request({}, {"Origin": "https://app.example"})
        self.assertIn("allow https://app.example", self.run_cli("doctor").stdout)

    def test_allowed_origin_accepted(self):
        message, headers = build_stateless_request("server/discover")
        self.run_cli("allow", "https://app.example")
        for origin in ("https://app.example", "https://localhost"):
            with self.subTest(origin):
                self.assertEqual(
                    self.send_request(message, headers | {"Origin": origin}).status, 200
                )

    def test_cors_preflight(self):
        page = {"Origin": "https://localhost", "Authorization": None}
        request_fields = {"Access-Control-Request-Headers": "authorization,mcp-param-x"}
        headers = self.send_request(None, page | request_fields, "OPTIONS").headers
        self.assertEqual(headers["Access-Control-Allow-Headers"], "authorization, mcp-param-x")
        self.assertIn("DELETE", headers["Access-Control-Allow-Methods"])

    def test_cors_headers_on_401(self):
        page = {"Origin": "https://localhost", "Authorization": None}
        reply = self.send_request({}, page)
        self.assertEqual(reply.status, 401)
        self.assertEqual(reply.headers["Access-Control-Allow-Origin"], page["Origin"])
        self.assertIn("Mcp-Session-Id", reply.headers["Access-Control-Expose-Headers"])

    def test_chunked_request_pipelining(self):
        body = b'{"jsonrpc":"2.0","id":1,"method":"initialize"}'
        chunks = b"5;x=y\r\n%b\r\n%x\r\n%b\r\n0\r\nT: 1\r\n\r\n" % (
            body[:5],
            len(body) - 5,
            body[5:],
        )
        plain = self.build_request_head(f"Content-Length: {len(body)}") + body
        replies = self.send_raw(
            self.build_request_head("Transfer-Encoding: chunked") + chunks + plain
        )
        self.assertEqual(replies.count(b'"protocolVersion"'), 2)

    def test_invalid_framing_closes_connection(self):
        chunked = self.build_request_head("Transfer-Encoding: chunked")
        lines = ["Content-Length: -1", "Content-Length: ²", "Content-Length : 1", "X: a\nY: b"]
        lines += ["Content-Length: 1\r\nContent-Length: 2", "Transfer-Encoding: gzip", " fold"]
        lines += ["Content-Length: 1\r\nTransfer-Encoding: chunked"]
        requests = [
            *map(self.build_request_head, lines),
            b"GET /\r\n\r\n",
            chunked + b"-1\r\n",
            chunked + b"1\r\nab\r\n",
        ]
        for request in requests:
            with self.subTest(request):
                replies = self.send_raw(request, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
                self.assertEqual(re.findall(rb"HTTP/1.1 (\d+)", replies), [b"400"], request)

    def test_unauthenticated_body_not_read(self):
        inner = self.build_request_head("Content-Length: 0")
        outer = f"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(inner)}\r\n"
        replies = self.send_raw(outer.encode() + b"Expect: 100-continue\r\n\r\n" + inner)
        self.assertEqual(re.findall(rb"HTTP/1.1 (\d+)", replies), [b"401"])

    def test_authenticated_request_gets_continue(self):
        self.assertIn(
            b" 100 ",
            self.send_raw(self.build_request_head("Expect: 100-continue", "Content-Length: 1")),
        )

    def test_unauthenticated_requests_not_logged(self):
        before = [x.read_bytes() for x in sorted(self.data_directory.glob("*.log"))]
        for _ in range(20):
            self.send_request({}, {"Authorization": "Bearer no"})
            self.send_request({}, {"Origin": "https://a.example"})
            self.send_raw(b"\x16\x03\x01junk\r\n\r\n")
        self.assertEqual(
            [x.read_bytes() for x in sorted(self.data_directory.glob("*.log"))], before
        )

    def test_idle_daemon_never_wakes(self):
        self.run_cli("allow", "shell")
        self.add_upstream("up")
        self.assert_call_succeeds("up__do")
        self.assert_call_succeeds("shell_exec", command="sleep 60", wait=0)
        self.send_request(*build_stateless_request("tools/list"), connection=self.open_connection())
        self.open_stream(None, self.open_session(), "GET")
        self.run_cli("allow", "sms", "--for", "1h")
        time.sleep(3.5)  # The timers of the upstream's start expire first.
        before = self.count_context_switches()
        time.sleep(2)
        self.assertEqual(self.count_context_switches(), before)


class ProtocolTest(GatewayTestCase):
    def test_version_negotiation(self):
        supported = ("2025-11-25", "2025-06-18", "2025-03-26")
        for requested in (*supported, "2024-11-05", STATELESS_VERSION, [], None):
            with self.subTest(requested):
                result = self.send_rpc({}, "initialize", {"protocolVersion": requested}).json[
                    "result"
                ]
                expected = requested if requested in supported else "2025-11-25"
                self.assertEqual(result["protocolVersion"], expected)

    def test_initialize_describes_server(self):
        result = self.send_rpc({}, "initialize", {"protocolVersion": None}).json["result"]
        self.assertEqual(result["capabilities"], {"tools": {"listChanged": True}})
        self.assertEqual(result["serverInfo"]["name"], "sully")
        self.assertRegex(result["instructions"], "off: .*shell")

    def test_session_state_survives_kill(self):
        active = self.open_session()
        ended = self.open_session()
        self.assertEqual(
            self.send_rpc(active, "notifications/initialized", request_id=None).status, 202
        )
        self.assertEqual(self.send_request(None, ended, "DELETE").status, 200)
        self.kill_daemon()
        self.start_daemon()
        self.assertEqual(
            self.send_rpc(active, "ping", request_id="").json,
            {"jsonrpc": "2.0", "id": "", "result": {}},
        )
        self.assertEqual(self.send_rpc(ended, "ping").status, 404)

    def test_forged_session_rejected(self):
        session_id = self.open_session()["Mcp-Session-Id"].replace("2025-11-25", "2025-06-18")
        self.assertEqual(self.send_rpc({"Mcp-Session-Id": session_id}, "ping").status, 404)

    def test_missing_session_rejected(self):
        self.assertEqual(self.send_rpc({}, "ping").status, 400)

    def test_session_errors_return_200(self):
        session = self.open_session()
        cases = [("nope", {}, -32601), ("tools/call", {"name": "nope"}, -32602)]
        cases += [("tools/call", {"name": 5}, -32602), ("tools/list", {"cursor": "x"}, -32602)]
        for method, params, code in cases:
            with self.subTest(method):
                reply = self.send_rpc(session, method, params, request_id=0)
                self.assertEqual(reply.status, 200)
                self.assertEqual(reply.json["id"], 0)
                self.assertEqual(reply.json["error"]["code"], code)

    def test_invalid_json_rejected(self):
        session = self.open_session()
        for body in (b"", b"{", b"\xff", b'{"id":NaN}', b'{"id":1e999}', b"[" * 500_000):
            with self.subTest(body):
                self.assertEqual(self.send_request(body, session).json["error"]["code"], -32700)

    def test_invalid_message_rejected(self):
        session = self.open_session()
        ping = {"jsonrpc": "2.0", "method": "ping"}
        ids = [ping | {"id": x} for x in (None, True, 1.5, {})]
        for body in (b"5", [], [ping], {}, ping | {"jsonrpc": "1"}, ping | {"params": 3}, *ids):
            with self.subTest(body):
                reply = self.send_request(body, session)
                self.assertEqual(reply.status, 400, body)
                self.assertEqual(reply.json["error"]["code"], -32600, body)

    def test_batch_in_oldest_version(self):
        ping = {"jsonrpc": "2.0", "method": "ping"}
        reply = self.send_request(
            [ping | {"id": 1}, ping, 7, []], self.open_session("2025-03-26")
        ).json
        self.assertEqual(
            [x.get("id", x.get("error", {}).get("code")) for x in reply], [1, -32600, -32600]
        )

    def test_stateless_result_fields(self):
        actual = self.send_request(*build_stateless_request("server/discover")).json["result"]
        self.assertEqual(actual["resultType"], "complete")
        self.assertEqual(actual["ttlMs"], 0)
        self.assertEqual(actual["cacheScope"], "private")
        self.assertEqual(actual["_meta"][META_PREFIX + "serverInfo"]["name"], "sully")

    def test_stateless_error_codes(self):
        message, headers = build_stateless_request(
            "tools/call", {"name": "echo_safe", "arguments": {"text": "x"}}
        )
        future = build_stateless_request(
            "tools/list", **{META_PREFIX + "protocolVersion": "2031-01-01"}
        )
        cases = [
            (message | {"params": {}}, headers, 400, -32602),
            (message, headers | {"Mcp-Name": "fs_read"}, 400, -32020),
            (message, headers | {"Mcp-Name": "=?base64?ZWNob19zYWZl!?="}, 400, -32020),
            (message, headers | {"Mcp-Method": None}, 400, -32020),
            (*future, 400, -32020),
            (future[0], future[1] | {"MCP-Protocol-Version": "2031-01-01"}, 400, -32022),
            (*build_stateless_request("ping"), 404, -32601),
            (*build_stateless_request("initialize"), 404, -32601),
        ]
        for body, sent, status, code in cases:
            with self.subTest(body):
                reply = self.send_request(body, sent)
                self.assertEqual(reply.status, status)
                self.assertEqual(reply.json["error"]["code"], code)
                self.assertEqual(reply.json["id"], 1)

    def test_base64_name_header_accepted(self):
        message, headers = build_tool_request("echo_safe", text="x")
        self.assertEqual(
            self.send_request(message, headers | {"Mcp-Name": "=?base64?ZWNob19zYWZl?="}).status,
            200,
        )

    def test_argument_errors_name_cause(self):
        self.assert_call_fails("'txt' is unknown.*text", "echo_safe", txt="x")
        self.assert_call_fails("text is required", "echo_safe")
        self.assert_call_fails("type string", "echo_safe", text=5)
        self.assert_call_fails("surrogate", "echo_safe", text="\ud800")
        self.assert_call_fails("type integer", "fs_list", limit=True)

    def test_missing_grant_names_command(self):
        self.assert_call_fails("allow shell", "shell_exec", command="true")

    def test_equivalent_json_values_accepted(self):
        self.assertEqual(
            self.assert_call_succeeds("fs_list", path=None, limit=5.0).metadata["total"], 0
        )

    def test_text_arguments_coerced(self):
        self.write_file("d/a", "one\ntwo\n")
        blanks = {"offset": "", "line": 0, "lines": "0", "encoding": ""}
        self.assertEqual(
            self.assert_call_succeeds("fs_read", path="d/a", limit="4", **blanks).payload, "one\n"
        )
        self.assertEqual(
            self.assert_call_succeeds("fs_edit", path="d/a", old="o", new="", all="true").is_error,
            False,
        )
        self.assertEqual(
            self.list_result_names("fs_find", path="", name="", sort="", after=0), ["d", "d/a"]
        )

    def test_numeric_text_stays_text(self):
        self.assertEqual(self.assert_call_succeeds("echo_safe", text="50").text, "50")

    def test_invalid_integer_text_rejected(self):
        for wrong in ("5 lines", "true", "[5]"):
            with self.subTest(wrong):
                self.assert_call_fails("type integer", "fs_list", limit=wrong)

    def test_blank_pattern_selects_nothing(self):
        self.write_file("d/a")
        for blank in ("", 0):
            with self.subTest(blank):
                self.assert_call_fails("pattern is blank", "fs_delete", path="d", pattern=blank)
        self.assert_call_succeeds("fs_delete", path="d/a", pattern="", before="")
        self.assertEqual(self.list_names(), ["d"])

    def test_tool_descriptions_state_policy(self):
        descriptions = " ".join(tool["description"] for tool in self.list_tools().values())
        self.assertRegex(descriptions, "off: .*shell.*owner can run.*Roots: ~/sully")

    def test_invalid_version_header_rejected(self):
        session = self.open_session()
        junk = session | {"MCP-Protocol-Version": "junk"}
        self.assertEqual(
            self.send_rpc(session | {"MCP-Protocol-Version": "1999"}, "ping").status, 400
        )
        self.assertEqual(self.send_request(None, junk, "DELETE").status, 400)
        self.assertEqual(self.send_request(None, junk, "GET").status, 400)

    def test_ended_session_rejects_responses(self):
        session = self.open_session()
        response = {"jsonrpc": "2.0", "id": 1, "result": {}}
        self.assertEqual(self.send_request(response, session).status, 202)
        self.send_request(None, session, "DELETE")
        self.assertEqual(self.send_request(response, session).status, 404)

    def open_notification_streams(self):
        """Return a session's GET stream and a stateless subscription with request id 7."""
        params = {"notifications": {"toolsListChanged": True}}
        stateless = self.open_stream(
            *build_stateless_request("subscriptions/listen", params, request_id=7)
        )
        meta = {"_meta": {META_PREFIX + "subscriptionId": 7}}
        self.assertEqual(next(stateless)["params"], params | meta)
        return self.open_stream(None, self.open_session(), "GET"), stateless

    def test_tool_changes_notify_clients(self):
        in_session, stateless = self.open_notification_streams()
        meta = {"_meta": {META_PREFIX + "subscriptionId": 7}}
        changed = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
        self.add_upstream("up")
        for name, change in {
            "a grant": lambda: self.run_cli("allow", "shell"),
            "a profile": lambda: self.call_admin("profiles.upsert", id="p", command="true"),
            "a first list": self.list_tools,
            "a new tool": lambda: self.assert_call_succeeds("up__do", add_tool="grown"),
        }.items():
            with self.subTest(name):
                change()
                self.assertEqual(next(in_session), changed)
                self.assertEqual(next(stateless), changed | {"params": meta})

    def test_rotation_closes_notification_streams(self):
        in_session, stateless = self.open_notification_streams()
        self.run_cli("allow", "https://changes-no-list.example")
        self.call_admin("tokens.rotate")
        self.assertEqual(list(in_session), [])
        self.assertEqual([event["id"] for event in stateless], [7])


# ==== Files =======================================================================================

TWO_FILE_SYSTEMS_PATCH = """
def replace_within_one_file_system(source, target, rename=os.replace):
    if ("/emulated/" in source) != ("/emulated/" in target):
        raise OSError(errno.EXDEV, "Invalid cross-device link")
    rename(source, target)
os.replace = replace_within_one_file_system
"""
JPEG = b"\xff\xd8\xff\xe0small\xff\xd9"


class FileReadTest(GatewayTestCase):
    def test_pages_preserve_characters(self):
        text = "가나다 🙂 line\r\n" * 4000
        for codec in ("utf-8", "utf-16-le", "gb18030"):
            with self.subTest(codec):
                self.write_file("a", text.encode(codec))
                self.assertEqual(
                    "".join(self.read_pages("fs_read", path="a", encoding=codec)), text
                )

    def test_small_limit_returns_character(self):
        self.write_file("a", "가🙂a")
        self.assertEqual(self.read_pages("fs_read", path="a", limit=1), ["가", "🙂", "a"])

    def test_offset_aligns_to_character(self):
        self.write_file("a", "가🙂a")
        self.assertEqual(
            [self.assert_call_succeeds("fs_read", path="a", offset=x).payload for x in (-7, 1, 99)],
            ["🙂a", "🙂a", ""],
        )

    def test_negative_offset_aligns(self):
        for codec, offset in (("gbk", -5), ("utf-16", -6), ("utf-8", -8)):
            with self.subTest(codec):
                self.write_file(
                    "a", ("行\n" + ("世" if codec == "gbk" else "🙂") + "你好").encode(codec)
                )
                self.assertEqual(
                    self.assert_call_succeeds(
                        "fs_read", path="a", offset=offset, encoding=codec
                    ).payload,
                    "你好",
                )

    def test_offset_in_multibyte_run(self):
        self.write_file("a", ("가나다라마바사" * 200 + "\n").encode("cp949"))
        self.assertEqual(
            self.assert_call_succeeds("fs_read", path="a", offset=-6, encoding="cp949").payload,
            "바사\n",
        )

    def test_offset_skips_invalid_bytes(self):
        self.write_file("a", b"caf\xe9 au lait")
        self.assertEqual(
            self.assert_call_succeeds("fs_read", path="a", offset=4).payload, " au lait"
        )

    def test_line_seek_is_exact(self):
        text = "".join(f"{n} 줄\u0a0a\r\x0c\n" for n in range(1, 250_001))
        for codec in ("utf-8", "utf-16"):
            with self.subTest(codec):
                self.write_file("log", text.encode(codec))
                for line in (2, 200_000, 250_000):
                    page = self.assert_call_succeeds(
                        "fs_read", path="log", line=line, encoding=codec
                    ).payload
                    self.assertTrue(page.startswith(f"{line} 줄"), page[:20])

    def test_line_past_eof_rejected(self):
        self.write_file("log", ("줄\u0a0a\r\x0c\n" * 250_000).encode("utf-16"))
        self.assert_call_fails(
            "no line 250002", "fs_read", path="log", line=250_002, encoding="utf-16"
        )

    def test_encoding_never_guessed(self):
        for data in ("你好".encode("gbk"), "hi".encode("utf-16-le"), b"\x80"):
            with self.subTest(data):
                self.write_file("a", data)
                self.assert_call_fails("`encoding`", "fs_read", path="a")
                page = self.assert_call_succeeds("fs_read", path="a", encoding="base64").payload
                self.assertEqual(base64.b64decode(page), data)

    def test_unsupported_codec_rejected(self):
        self.write_file("a", b"\x80")
        for codec in ("hex", "punycode", "iso2022_jp", "nope", "a\0"):
            with self.subTest(codec):
                self.assert_call_fails("text codec", "fs_read", path="a", encoding=codec)

    def test_small_image_returned_whole(self):
        self.write_file("a.jpg", JPEG)
        image = self.assert_call_succeeds("fs_read", path="a.jpg").content[1]
        self.assertEqual(image["mimeType"], "image/jpeg")
        self.assertEqual(base64.b64decode(image["data"]), JPEG)

    def test_large_photo_uses_thumbnail(self):
        self.write_file("b.jpg", build_large_jpeg())
        result = self.assert_call_succeeds("fs_read", path="b.jpg")
        self.assertEqual(result.metadata["picture"], "thumbnail")
        self.assertEqual(base64.b64decode(result.content[1]["data"]), JPEG)

    def test_large_image_needs_imagemagick(self):
        self.write_file("c.jpg", b"\x89PNG" + bytes(MIB))
        self.assertRegex(
            self.assert_call_succeeds("fs_read", path="c.jpg").payload, "700 KB.*imagemagick"
        )

    def test_resize_preferred_to_thumbnail(self):
        self.write_file("b.jpg", build_large_jpeg())
        self.write_script("magick", "head -c 4")
        self.assertEqual(
            self.assert_call_succeeds("fs_read", path="b.jpg").metadata["picture"], "shrunk"
        )

    def test_large_listing_paginated(self):
        for n in range(3000):
            self.write_file(f"many/{n:05}.txt", b"12", "2026-03-14T09:30")
        pages = self.read_pages("fs_list", path="many")
        self.assertLessEqual(max(map(len, pages)), 16_000)
        lines = [f"file 2 2026-03-14T09:30 {n:05}.txt" for n in range(3000)]
        self.assertEqual("\n".join(pages).split("\n"), lines)
        self.assertEqual(
            self.assert_call_succeeds("fs_list", path="many", limit=2).metadata,
            {"total": 3000, "next_offset": 2, "eof": False},
        )
        self.assertEqual(len("\n".join(self.read_pages("fs_find", name="*.TXT")).split("\n")), 3000)

    def test_listing_escapes_names(self):
        self.write_file("two\nfile 9 lines")
        self.write_file(os.fsdecode(b"latin\xe9"))
        self.assertEqual(self.list_result_names("fs_list"), ['"latin?"', '"two\\nfile 9 lines"'])

    def test_glob_normalizes_names(self):
        name = unicodedata.normalize("NFD", "사진/Café.TXT")
        self.write_file(name, "found")
        for glob in ("café*", "**/*.txt", "사진/*"):
            with self.subTest(glob):
                self.assertEqual(self.list_result_names("fs_find", name=glob), [name])

    def test_path_normalizes_unicode(self):
        self.write_file(unicodedata.normalize("NFD", "사진/Café.TXT"), "found")
        self.assertEqual(
            self.assert_call_succeeds("fs_read", path="사진/Café.TXT").payload, "found"
        )
        self.assert_call_succeeds("fs_write", path="사진/새 파일", content="x")
        self.assertEqual(len(os.listdir(self.root)), 1)

    def test_globs_match_directories(self):
        for name in ("a/src/x.py", "src/y.py", "src/z/z.py", "mysrc/w.py"):
            self.write_file(name)
        globs = {"**/src/*.py": "xy", "src/**/?.py": "yz", "./src/*.py": "y", "src/**.py": "yz"}
        for glob, expected in globs.items():
            with self.subTest(glob):
                actual = self.list_result_names("fs_find", name=glob)
                self.assertEqual("".join(Path(name).stem for name in actual), expected)

    def test_tilde_directory_result_readable(self):
        self.write_file("~/t.q")
        (unusual,) = self.list_result_names("fs_find", name="*.q")
        self.assertEqual(self.assert_call_succeeds("fs_read", path=unusual).payload, "x")

    def test_search_passes_replacement_character(self):
        self.write_file("a", "\ufffd\n" + "x\n" * sully_mcp.BLOCK_SIZE + "café")
        self.assertRegex(self.assert_call_succeeds("fs_find", text="café").payload, r"^a:\d+:café$")

    def test_text_search_is_literal(self):
        self.write_file("a.py", "\ufeffa.*b a.*b\r\naxb\r\n  a.*b\r\n")
        self.write_file(
            "long", "x" * (sully_mcp.BLOCK_SIZE - 2) + "a.*b" + "y" * MIB + "a.*b\n\na.*b"
        )
        self.write_file("wide.txt", "a.*b".encode("utf-16-le"))
        self.write_file(".trash/old", "a.*b")
        result = self.assert_call_succeeds("fs_find", text="a.*b")
        self.assertEqual(result.payload.split("\n")[:2], ["a.py:1:a.*b a.*b", "a.py:3:  a.*b"])
        self.assertEqual([x[:7] for x in result.payload.split("\n")[2:]], ["long:1:", "long:3:"])
        self.assertEqual(result.metadata["unreadable"], 1)

    def test_search_counts_undecodable_files(self):
        self.write_file("wide.txt", "a.*b".encode("utf-16-le"))
        self.write_file("korean.txt", "안녕".encode("cp949"))
        self.assertEqual(
            self.assert_call_succeeds("fs_find", text="안녕").metadata["unreadable"], 2
        )

    def test_search_accepts_file_path(self):
        self.write_file("a.py", "\ufeffa.*b\r\naxb\r\n")
        self.assertEqual(
            self.assert_call_succeeds("fs_find", path="a.py", text="axb").payload, "a.py:2:axb"
        )

    def test_file_metadata(self):
        self.write_file("a", b"abc").chmod(0o640)
        metadata = self.assert_call_succeeds("fs_metadata", path="a", sha256=True).metadata
        expected = {
            "kind": "file",
            "size": 3,
            "mode": "0640",
            "sha256": hashlib.sha256(b"abc").hexdigest(),
        }
        self.assertEqual(metadata, metadata | expected)

    def test_fifo_never_blocks(self):
        os.mkfifo(self.root / "pipe")
        self.assert_call_fails("special", "fs_read", path="pipe")
        self.assert_call_fails("special", "fs_write", path="pipe", content="x", mode="append")
        self.assert_call_fails("FIFO", "fs_copy", source="pipe", destination="b")
        self.assertEqual(self.assert_call_succeeds("fs_find", text="x").payload, "")


def build_large_jpeg():
    """Return a JPEG of over 1 MiB whose EXIF thumbnail is JPEG."""
    exif = b"Exif\0\0II*\0" + JPEG
    return b"\xff\xd8\xff\xe1" + (len(exif) + 2).to_bytes(2, "big") + exif + bytes(MIB)


def build_png(width, height):
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height) + b"IEND"


def build_zip(**files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def build_docx(body, prologue=""):
    xml = f'{prologue}<w:document xmlns:w="urn:w"><w:body>{body}</w:body></w:document>'
    return build_zip(**{"word/document.xml": xml})


def build_paragraph(text):
    return f"<w:p><w:pPr><w:tabs><w:tab/></w:tabs></w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>"


class DocumentTest(GatewayTestCase):
    def test_bom_selects_encoding(self):
        for codec in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le"):
            with self.subTest(codec):
                self.write_file("a", "\ufeff문 Gate\r\ncode\r\n".encode(codec))
                self.assertEqual(
                    self.assert_call_succeeds("fs_read", path="a").payload, "문 Gate\r\ncode\r\n"
                )
                self.assertEqual(
                    self.assert_call_succeeds("fs_read", path="a", line=2).payload, "code\r\n"
                )
                self.assertEqual(
                    self.assert_call_succeeds("fs_find", text="문").payload, "a:1:문 Gate"
                )

    def test_binary_file_rejected(self):
        self.write_file("a", b"\x7fELF\0\0")
        self.assertNotIn("gbk", self.assert_call_fails("binary", "fs_read", path="a").text)

    def test_decode_error_names_offset(self):
        self.write_file("a", b"x" * 300_000 + b"\xe9 au lait")
        self.assert_call_fails("offset 300000", "fs_read", path="a", offset=300_000)
        self.assert_call_fails("offset 300000", "fs_edit", path="a", old="au", new="")

    def test_truncated_character_rejected(self):
        self.write_file("a", "가".encode()[:2])
        self.assert_call_fails("offset 0 is invalid", "fs_read", path="a")

    def test_lines_limits_line_count(self):
        self.write_file("a", "".join(f"{n}\n" for n in range(1, 1001)))
        page = self.assert_call_succeeds("fs_read", path="a", line=900, lines=3)
        self.assertEqual(page.payload, "900\n901\n902\n")
        rest = self.assert_call_succeeds(
            "fs_read", path="a", offset=page.metadata["next_offset"], lines=500
        )
        self.assertEqual((rest.payload[:4], rest.metadata["eof"]), ("903\n", True))

    def test_docx_text_extracted(self):
        cells = "".join(f"<w:tc>{build_paragraph(text)}</w:tc>" for text in ("a", "b &amp; c"))
        row = f"<w:tr>{cells}</w:tr>"
        deleted_run = "<w:del><w:r><w:delText>gone</w:delText></w:r></w:del>"
        self.write_file(
            "a.docx",
            build_docx(f"<w:tbl>{row}</w:tbl>{deleted_run}" + build_paragraph("안녕") * 5000),
        )
        text = "".join(self.read_pages("fs_read", path="a.docx"))
        self.assertEqual(text, "a\tb & c\n" + "안녕\n" * 5000)

    def test_docx_change_invalidates_cache(self):
        self.write_file("a.docx", build_docx(build_paragraph("older")))
        self.assert_call_succeeds("fs_read", path="a.docx")
        self.write_file("a.docx", build_docx(build_paragraph("newer")))
        self.assertEqual(
            self.assert_call_succeeds("fs_read", path="a.docx", encoding="utf-8").payload, "newer\n"
        )

    def test_zip_entries_listed(self):
        self.write_file("a.zip", build_zip(first="abc", second=""))
        self.assertEqual(
            self.assert_call_succeeds("fs_read", path="a.zip").payload, "3 first\n0 second\n"
        )

    def test_unsafe_zip_rejected(self):
        def set_declared_size(data, size):
            index = data.rindex(b"PK\1\2") + 24
            return data[:index] + struct.pack("<I", size) + data[index + 4 :]

        cases = {
            "unpack to 3814 MiB": set_declared_size(build_zip(a="x"), 4_000_000_000),
            "over 64 MiB": set_declared_size(build_docx(""), 500_000_000),
            "cannot be read": set_declared_size(build_docx(" " * 20_000_000), 1000),
            "DOCTYPE": build_docx("&a;", '<!DOCTYPE x [<!ENTITY a "b">]>'),
            "binary": b"PK\3\4 and nothing more",
        }
        for error_pattern, data in cases.items():
            with self.subTest(error_pattern):
                self.write_file("bad", data)
                self.assert_call_fails(error_pattern, "fs_read", path="bad")

    def test_pdf_needs_poppler(self):
        self.write_file("-a.pdf", "%PDF-1.4\nthe text")
        self.assert_call_fails("pkg install poppler", "fs_read", path="-a.pdf")

    def test_pdf_piped_to_pdftotext(self):
        self.write_file("-a.pdf", "%PDF-1.4\nthe text")
        self.write_script("pdftotext", "tail -n 1")
        self.assertEqual(self.assert_call_succeeds("fs_read", path="-a.pdf").payload, "the text")

    def test_resize_names_decoder(self):
        tall_jpeg = b"\xff\xd8\xff\xe0\0\2\xff\xc0\0\x11\x08" + struct.pack(">HH", 20_000, 500)
        tall_jpeg += b"\xff\xd9"
        tall_webp = b"RIFF....WEBPVP8X" + bytes(8) + b"\1\0\0" + (15_999).to_bytes(3, "little")
        cases = [
            ("png", build_png(1080, 20_000), "20000 pixels"),
            ("png", build_png(1080, 1920) + bytes(MIB), "700 KB"),
            ("png", build_png(100, 100)[:-4], "truncated"),
            ("jpeg", tall_jpeg, "20000 pixels"),
            ("webp", tall_webp, "16000 pixels"),
            ("heic", b"\0\0\0\x18ftypheic", "HEIC"),
        ]
        for kind, data, error_pattern in cases:
            with self.subTest(error_pattern):
                self.write_file("a", data)
                (self.bin_directory / "magick").unlink(missing_ok=True)
                self.assertRegex(
                    self.assert_call_succeeds("fs_read", path="a").payload,
                    f"{error_pattern}.*imagemagick",
                )
                self.write_script("magick", 'echo "$@"')
                image = self.assert_call_succeeds("fs_read", path="a").content[1]
                self.assertIn(f" {kind}:-[0] ".encode(), base64.b64decode(image["data"]))

    def test_resize_failure_reported(self):
        self.write_file("a", b"\0\0\0\x18ftypheic")
        self.write_script("magick", "exit 1")
        self.assertIn("could not resize", self.assert_call_succeeds("fs_read", path="a").payload)

    def test_resize_failure_returns_original(self):
        self.write_script("magick", "exit 1")
        self.write_file("a", build_png(1080, 2400))
        self.assertEqual(
            self.assert_call_succeeds("fs_read", path="a").metadata["picture"], "whole"
        )


def build_relationships(*relationships):
    """Return a .rels part for (type, target) pairs. The ids are r0, r1 and so on."""
    elements = [
        f'<Relationship Id="r{index}" Type="urn:types/{kind}" Target="{target}"'
        + (' TargetMode="External"/>' if kind == "hyperlink" else "/>")
        for index, (kind, target) in enumerate(relationships)
    ]
    return f"<Relationships>{''.join(elements)}</Relationships>"


def build_office_file(main_xml, related_parts=(), extra_members=None):
    """Return a package. `related_parts` has a (type, XML) pair for each of 0.xml, 1.xml, ..."""
    members = {
        "_rels/.rels": build_relationships(("officeDocument", "/parts/main.xml")),
        "parts/main.xml": main_xml,
    }
    relationships = []
    for index, (kind, content) in enumerate(related_parts):
        members[f"parts/{index}.xml"] = content
        relationships.append((kind, content if kind == "hyperlink" else f"{index}.xml"))
    members["parts/_rels/main.xml.rels"] = build_relationships(*relationships)
    return build_zip(**members | (extra_members or {}))


def build_run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def build_workbook(*sheets, strings=(), styles="", properties="", extra_members=None):
    """Return an .xlsx file. Each of `sheets` is the XML of its rows, and is named S0, S1, ..."""
    entries = "".join(f'<sheet name="S{index}" r:id="r{index}"/>' for index in range(len(sheets)))
    parts = [("worksheet", f"<worksheet>{rows}</worksheet>") for rows in sheets]
    parts.append(("sharedStrings", f"<sst>{''.join(f'<si>{xml}</si>' for xml in strings)}</sst>"))
    parts.append(("styles", f"<styleSheet>{styles}</styleSheet>"))
    main_xml = f"<workbook>{properties}<sheets>{entries}</sheets></workbook>"
    return build_office_file(main_xml, parts, extra_members)


def build_presentation(*slides, attributes="", extra_members=None):
    """Return a .pptx file whose part names are in the reverse order of `slides`."""
    indexes = reversed(range(len(slides)))
    entries = "".join(f'<p:sldId id="{256 + index}" r:id="r{index}"/>' for index in indexes)
    parts = [("slide", f"<p:sld {attributes}>{xml}</p:sld>") for xml in reversed(slides)]
    main_xml = f"<p:presentation><p:sldIdLst>{entries}</p:sldIdLst></p:presentation>"
    return build_office_file(main_xml, parts, extra_members)


def build_slide_paragraph(text, paragraph_properties="", run_properties=""):
    return f"<a:p>{paragraph_properties}<a:r>{run_properties}<a:t>{text}</a:t></a:r></a:p>"


def build_unflagged_zip(name, codec):
    """Return a zip with one name in `codec` and no UTF-8 flag, as Info-ZIP writes it."""
    encoded_name = name.encode(codec)
    placeholder = "?" * len(encoded_name)
    return build_zip(**{placeholder: "abc"}).replace(placeholder.encode(), encoded_name)


class ReaderTestCase(GatewayTestCase):
    def read_content(self, content, **arguments):
        self.write_file("file", content)
        return self.assert_call_succeeds("fs_read", path="file", **arguments)

    def assert_read_fails(self, error_pattern, content, **arguments):
        self.write_file("file", content)
        self.assert_call_fails(error_pattern, "fs_read", path="file", **arguments)

    def stub_pdftotext(self):
        """Install a pdftotext that prints all but the first line of the file."""
        self.write_script("pdftotext", "tail -n +2")


class InvalidByteTest(ReaderTestCase):
    def test_preceding_text_returned(self):
        self.assertEqual(self.read_content(b"one\ntwo \xff three\n").payload, "one\ntwo ")

    def test_result_names_offset(self):
        self.assertEqual(self.read_content("é".encode() + b"\xffx").metadata["invalid_offset"], 2)

    def test_result_suggests_encoding(self):
        self.assertIn("`encoding`", self.read_content(b"caf\xe9 noir").metadata["hint"])

    def test_paging_skips_invalid_bytes(self):
        self.write_file("a", b"one\xff\xfetwo\xe2\x82three\xff")
        self.assertEqual(self.read_pages("fs_read", path="a"), ["one", "two", "three"])

    def test_invalid_byte_at_page_end(self):
        self.write_file("a", b"1234\xff5678")
        self.assertEqual(self.read_pages("fs_read", path="a", limit=4), ["1234", "5678"])

    def test_leading_invalid_byte_rejected(self):
        self.assert_read_fails("offset 0 is invalid.*continue from offset 1", b"\xe9t")

    def test_encoding_decodes_whole_file(self):
        self.assertEqual(self.read_content(b"caf\xe9 noir", encoding="cp1252").payload, "café noir")

    def test_encoding_overrides_image_signature(self):
        text = "GIF89a is the signature of a GIF.\n"
        self.assertEqual(self.read_content(text, encoding="utf-8").payload, text)


class ImageBoundTest(ReaderTestCase):
    def setUp(self):
        super().setUp()
        self.write_script("magick", 'echo "$@"')

    def test_narrow_image_unchanged(self):
        self.assertEqual(self.read_content(build_png(500, 7000)).metadata["picture"], "whole")

    def test_large_pixel_count_resized(self):
        self.assertEqual(self.read_content(build_png(3000, 3000)).metadata["picture"], "shrunk")


class PdfTest(ReaderTestCase):
    def test_layout_requested(self):
        self.write_script("pdftotext", 'echo "$@"')
        self.assertIn("-layout", self.read_content("%PDF-1.4\n").payload.split())

    def test_empty_pages_reported(self):
        self.stub_pdftotext()
        result = self.read_content("%PDF-1.4\none\f\fthree\f \n\f")
        self.assertRegex(result.metadata["warning"], r"no text.*\[2, 4\]")

    def test_complete_pdf_has_no_warning(self):
        self.stub_pdftotext()
        self.assertNotIn("warning", self.read_content("%PDF-1.4\none\ftwo\f").metadata)

    def test_scanned_pdf_rejected(self):
        self.stub_pdftotext()
        self.assert_read_fails("no text.*scans", "%PDF-1.4\n\f\f")

    def test_missing_language_pack_reported(self):
        self.write_script("pdftotext", "echo text; echo 'Error: Missing language pack for X' >&2")
        self.assertIn("poppler-data", self.read_content("%PDF-1.4\n").metadata["warning"])

    def test_syntax_error_reported(self):
        self.write_script("pdftotext", "echo text; echo 'Syntax Error (7): Bad block header' >&2")
        self.assertIn("Bad block header", self.read_content("%PDF-1.4\n").metadata["warning"])

    def test_warning_repeated_on_later_page(self):
        self.stub_pdftotext()
        self.assertIn("warning", self.read_content("%PDF-1.4\none\f\f", offset=1).metadata)


class WordTest(ReaderTestCase):
    superscript = '<w:vertAlign w:val="superscript"/>'
    numbering = """<w:numbering><w:abstractNum w:abstractNumId="0">
        <w:lvl w:ilvl="0"><w:numFmt w:val="decimal"/><w:lvlText w:val="%1."/></w:lvl>
        <w:lvl w:ilvl="1"><w:numFmt w:val="lowerLetter"/><w:lvlText w:val="%1(%2)"/></w:lvl>
        <w:lvl w:ilvl="2">
          <w:start w:val="4"/><w:numFmt w:val="upperRoman"/><w:lvlText w:val="%3."/></w:lvl>
        <w:lvl w:ilvl="3"><w:numFmt w:val="bullet"/></w:lvl></w:abstractNum>
        <w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>
        <w:num w:numId="2"><w:abstractNumId w:val="0"/>
          <w:lvlOverride w:ilvl="0"><w:startOverride w:val="1"/></w:lvlOverride></w:num>
        </w:numbering>"""

    def read_body(self, body, **related_parts):
        main_xml = f"<w:document><w:body>{body}</w:body></w:document>"
        return self.read_content(build_office_file(main_xml, related_parts.items())).payload

    def read_paragraph(self, *children, **related_parts):
        return self.read_body(f"<w:p>{''.join(children)}</w:p>", **related_parts).removesuffix("\n")

    def build_list_item(self, list_id, level):
        numbering = f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="{list_id}"/></w:numPr>'
        return f"<w:p><w:pPr>{numbering}</w:pPr>{build_run('x')}</w:p>"

    def read_list_markers(self, *items):
        body = "".join(self.build_list_item(*item) for item in items)
        return self.read_body(body, numbering=self.numbering).split()[::2]

    def build_cell(self, text, properties=""):
        return f"<w:tc><w:tcPr>{properties}</w:tcPr>{build_paragraph(text)}</w:tc>"

    def read_equation(self, xml):
        """In `xml`, `{x}` stands for a run with the text x."""
        xml = re.sub(r"\{(\w+)\}", r"<m:r><m:t>\1</m:t></m:r>", xml)
        text = self.read_paragraph(f"<m:oMath>{xml}</m:oMath>")
        return re.fullmatch(r"\[equation: (.*)\]", text)[1]

    def test_main_part_found_by_relationship(self):
        self.assertEqual(self.read_body(build_paragraph("text")), "text\n")

    def test_run_properties_rendered(self):
        cases = {
            self.superscript: "10^(6)",
            '<w:vertAlign w:val="subscript"/>': "10_(6)",
            "<w:strike/>": "10~~6~~",
            '<w:strike w:val="0"/>': "106",
            "<w:vanish/>": "10[hidden: 6]",
            "<w:b/>": "106",
        }
        for properties, expected in cases.items():
            with self.subTest(properties):
                text = self.read_paragraph(build_run("10"), build_run("6", properties))
                self.assertEqual(text, expected)

    def test_inherited_style_rendered(self):
        styles = f"""<w:styles><w:style w:styleId="a"><w:basedOn w:val="b"/></w:style>
            <w:style w:styleId="b"><w:rPr>{self.superscript}</w:rPr></w:style></w:styles>"""
        run = build_run("2", '<w:rStyle w:val="a"/>')
        self.assertEqual(self.read_paragraph(run, styles=styles), "^(2)")

    def test_style_cycle_terminates(self):
        styles = '<w:styles><w:style w:styleId="a"><w:basedOn w:val="a"/></w:style></w:styles>'
        run = build_run("2", '<w:rStyle w:val="a"/>')
        self.assertEqual(self.read_paragraph(run, styles=styles), "2")

    def test_split_superscript_joined(self):
        exponent = [build_run(digit, self.superscript) for digit in "12"]
        self.assertEqual(self.read_paragraph(build_run("10"), *exponent), "10^(12)")

    def test_merged_cell_keeps_columns(self):
        cells = self.build_cell("Total", '<w:gridSpan w:val="2"/>') + self.build_cell("9.50")
        self.assertEqual(self.read_body(f"<w:tr>{cells}</w:tr>"), "Total\t\t9.50\n")

    def test_indented_row_keeps_columns(self):
        row = f'<w:tr><w:trPr><w:gridBefore w:val="2"/></w:trPr>{self.build_cell("5")}</w:tr>'
        self.assertEqual(self.read_body(row), "\t\t5\n")

    def test_multiline_cell_stays_in_row(self):
        cell = f"<w:tc>{build_paragraph('a')}{build_paragraph('b')}</w:tc>"
        self.assertEqual(self.read_body(f"<w:tr>{cell}{self.build_cell('c')}</w:tr>"), "a b\tc\n")

    def test_margin_text_rendered(self):
        for kind in ("header", "footer"):
            with self.subTest(kind):
                part = {kind: f"<w:hdr>{build_paragraph('Draft')}</w:hdr>"}
                text = self.read_body(build_paragraph("a"), **part)
                self.assertEqual(text, f"a\n\n# {kind}\nDraft\n")

    def test_notes_rendered(self):
        for kind in ("footnote", "endnote", "comment"):
            with self.subTest(kind):
                part = {f"{kind}s": f'<w:{kind} w:id="2">{build_paragraph("net")}</w:{kind}>'}
                reference = f'<w:r><w:{kind}Reference w:id="2"/></w:r>'
                text = self.read_paragraph(build_run("5"), reference, **part)
                self.assertEqual(text, f"5[{kind} 2]\n\n# {kind}s\n[{kind} 2] net")

    def test_list_numbers_rendered(self):
        markers = self.read_list_markers((1, 0), (1, 1), (1, 1), (1, 2), (1, 3), (1, 0), (1, 1))
        self.assertEqual(markers, ["1.", "1(a)", "1(b)", "IV.", "-", "2.", "2(a)"])

    def test_list_override_restarts_numbers(self):
        markers = self.read_list_markers((1, 0), (1, 0), (2, 0), (2, 0))
        self.assertEqual(markers, ["1.", "2.", "1.", "2."])

    def test_list_continues_after_restart(self):
        markers = self.read_list_markers((1, 0), (1, 0), (2, 0), (1, 0))
        self.assertEqual(markers, ["1.", "2.", "1.", "2."])

    def test_deleted_list_item_has_no_number(self):
        item = self.build_list_item(1, 0)
        deleted_item = item.replace("</w:pPr>", "<w:rPr><w:del/></w:rPr></w:pPr><w:del>")
        deleted_item = deleted_item.replace("</w:p>", "</w:del></w:p>")
        self.assertEqual(self.read_body(deleted_item + item, numbering=self.numbering), "1. x\n")

    def test_tracked_changes_applied(self):
        changes = [f"<w:{tag}>{build_run(tag)}</w:{tag}>" for tag in ("del", "ins", "moveFrom")]
        self.assertEqual(self.read_paragraph(*changes), "ins")

    def test_hyperlink_target_rendered(self):
        link = f'<w:hyperlink r:id="r0">{build_run("terms")}</w:hyperlink>'
        text = self.read_paragraph(link, hyperlink="https://example.com/a")
        self.assertEqual(text, "terms <https://example.com/a>")

    def test_relative_hyperlink_unchanged(self):
        link = f'<w:hyperlink r:id="r0">{build_run("terms")}</w:hyperlink>'
        self.assertEqual(self.read_paragraph(link, hyperlink="../a.pdf"), "terms <../a.pdf>")

    def test_omitted_content_reported(self):
        cases = {
            "a:blip": "[image]",
            "c:chart": "[chart]",
            "o:OLEObject": "[embedded object]",
            "w:sym": "[symbol]",
        }
        for tag, expected in cases.items():
            with self.subTest(tag):
                self.assertEqual(self.read_paragraph(f"<w:r><{tag}/></w:r>"), expected)

    def test_text_box_separated(self):
        text_box = f"<w:r><w:txbxContent>{build_paragraph('5')}</w:txbxContent></w:r>"
        self.assertEqual(self.read_paragraph(build_run("10"), text_box).split(), ["10", "5"])

    def test_checkbox_state_rendered(self):
        states = ['<w:default w:val="0"/><w:checked/>', '<w:default w:val="0"/>']
        boxes = [f"<w:r><w:checkBox>{state}</w:checkBox></w:r>" for state in states]
        self.assertEqual(self.read_paragraph(*boxes), "[x][ ]")

    def test_fraction_rendered(self):
        fraction = "<m:f><m:num>{1}</m:num><m:den>{2}</m:den></m:f>"
        self.assertEqual(self.read_equation(fraction), "(1)/(2)")

    def test_equation_structure_rendered(self):
        bars = '<m:dPr><m:begChr m:val="|"/><m:endChr m:val="|"/></m:dPr>'
        cases = {
            "<m:rad><m:deg>{3}</m:deg><m:e>{8}</m:e></m:rad>": "root(degree 3: 8)",
            "<m:rad><m:deg/><m:e>{8}</m:e></m:rad>": "root(8)",
            "<m:d><m:e>{1}</m:e><m:e>{2}</m:e></m:d>": "(1, 2)",
            "<m:d>" + bars + "<m:e>{x}</m:e></m:d>": "|x|",
            "<m:m><m:mr><m:e>{1}</m:e><m:e>{2}</m:e></m:mr></m:m>": "[1, 2]",
            "<m:nary><m:sub>{0}</m:sub><m:e>{x}</m:e></m:nary>": "∫_(0)x",
            "<m:bar><m:e>{x}</m:e></m:bar>": "bar(x)",
        }
        for xml, expected in cases.items():
            with self.subTest(expected):
                self.assertEqual(self.read_equation(xml), expected)

    def test_truncated_xml_rejected(self):
        main_xml = f"<w:document><w:body>{build_paragraph('a')}"
        self.assert_read_fails("cannot be read", build_office_file(main_xml))


class ExcelTest(ReaderTestCase):
    def read_rows(self, rows, **options):
        return self.read_content(build_workbook(rows, **options)).payload.removeprefix("# S0\n")

    def read_cell(self, cell, **options):
        return self.read_rows(f"<row>{cell}</row>", **options).removesuffix("\n")

    def read_number(self, value, number_format, **options):
        """`number_format` is the id of a built-in format, or a format code."""
        format_id = number_format if isinstance(number_format, int) else 164
        styles = f"""<numFmts><numFmt numFmtId="164" formatCode='{number_format}'/></numFmts>
            <cellXfs><xf numFmtId="0"/><xf numFmtId="{format_id}"/></cellXfs>"""
        return self.read_cell(f'<c s="1"><v>{value}</v></c>', styles=styles, **options)

    def test_sheets_named_in_order(self):
        sheets = [f"<row><c><v>{value}</v></c></row>" for value in (1, 2)]
        self.assertEqual(self.read_content(build_workbook(*sheets)).payload, "# S0\n1\n# S1\n2\n")

    def test_hidden_sheet_marked(self):
        main_xml = '<workbook><sheet name="Old" state="hidden" r:id="r0"/></workbook>'
        content = build_office_file(main_xml, [("worksheet", "<worksheet/>")])
        self.assertEqual(self.read_content(content).payload, "# Old (hidden)\n")

    def test_empty_cells_keep_columns(self):
        cells = '<c r="B1"><v>1</v></c><c r="C1"/><c r="AA1"><v>2</v></c><c><v>3</v></c>'
        self.assertEqual(self.read_cell(cells).split("\t"), ["", "1", *[""] * 24, "2", "3"])

    def test_empty_rows_keep_positions(self):
        rows = "".join(f'<row r="{number}"><c><v>{number}</v></c></row>' for number in (2, 5))
        self.assertEqual(self.read_rows(rows), "\n2\n\n\n5\n")

    def test_cell_types_rendered(self):
        cases = {
            '<c t="inlineStr"><is><t>text</t></is></c>': "text",
            '<c t="b"><v>0</v></c>': "FALSE",
            '<c t="e"><v>#DIV/0!</v></c>': "#DIV/0!",
            "<c><v>0.30000000000000004</v></c>": "0.3",
            "<c><v>123456789012345</v></c>": "123456789012345",
            "<c><f>SUM(A1:A2)</f><v>7</v></c>": "7",
            "<c><f>SUM(A1:A2)</f><v/></c>": "=SUM(A1:A2)",
        }
        for cell, expected in cases.items():
            with self.subTest(cell):
                self.assertEqual(self.read_cell(cell), expected)

    def test_empty_formula_result_stays_empty(self):
        self.assertEqual(self.read_cell('<c t="str"><f>""</f><v/></c><c><v>1</v></c>'), "\t1")

    def test_shared_string_omits_phonetic_text(self):
        strings = ["<t>a</t>", "<r><t>東</t></r><r><t>京</t></r><rPh><t>トウキョウ</t></rPh>"]
        self.assertEqual(self.read_cell('<c t="s"><v>1</v></c>', strings=strings), "東京")

    def test_multiline_cell_stays_in_row(self):
        text = self.read_cell('<c t="s"><v>0</v></c>', strings=["<t>a\nb\tc</t>"])
        self.assertEqual(text, "a b c")

    def test_escaped_line_break_decoded(self):
        text = self.read_cell('<c t="s"><v>0</v></c>', strings=["<t>a_x000D_\nb</t>"])
        self.assertEqual(text, "a b")

    def test_dates_rendered_as_iso(self):
        cases = [
            (45231, 14, "2023-11-01"),
            (45231, "[$-409]d mmm yy", "2023-11-01"),
            (45231.5, 22, "2023-11-01T12:00:00"),
            (0.75, 20, "18:00:00"),
            (1.5, "[h]:mm", "36:00:00"),
        ]
        for value, number_format, expected in cases:
            with self.subTest(number_format):
                self.assertEqual(self.read_number(value, number_format), expected)

    def test_number_format_is_not_date(self):
        for number_format in (4, "General", '0 "days"', "[Red]0.00", r"0\m", "0.00E+00"):
            with self.subTest(number_format):
                self.assertEqual(self.read_number(45231, number_format), "45231")

    def test_1904_epoch_applied(self):
        text = self.read_number(1, 14, properties='<workbookPr date1904="1"/>')
        self.assertEqual(text, "1904-01-02")

    def test_1900_leap_day_compensated(self):
        dates = [self.read_number(value, 14) for value in (1, 59, 61)]
        self.assertEqual(dates, ["1900-01-01", "1900-02-28", "1900-03-01"])

    def test_chart_reported(self):
        members = {
            "parts/_rels/0.xml.rels": build_relationships(("drawing", "../drawing.xml")),
            "drawing.xml": "<xdr:wsDr><c:chart/></xdr:wsDr>",
        }
        self.assertIn("[chart]", self.read_rows("", extra_members=members))

    def test_missing_sheet_rejected(self):
        main_xml = '<workbook><sheet name="A" r:id="r0"/></workbook>'
        self.assert_read_fails("cannot be read", build_office_file(main_xml))

    def test_number_format_changes_meaning(self):
        epoch = sully_mcp.datetime(1899, 12, 30)
        self.assertEqual(sully_mcp.format_cell_number("501", "00000", epoch), "00501")
        self.assertEqual(sully_mcp.format_cell_number("1.5", "h:mm", epoch), "36:00:00")


class PowerPointTest(ReaderTestCase):
    numbered = '<a:pPr><a:buAutoNum type="arabicPeriod"/></a:pPr>'

    def read_slide(self, xml, **options):
        text = self.read_content(build_presentation(xml, **options)).payload
        return text.removeprefix("# Slide 1\n")

    def read_related_part(self, kind, xml):
        members = {"parts/_rels/0.xml.rels": build_relationships((kind, "/a.xml")), "a.xml": xml}
        return self.read_slide("", extra_members=members)

    def test_slides_in_presentation_order(self):
        content = build_presentation(*map(build_slide_paragraph, "ab"))
        self.assertEqual(self.read_content(content).payload, "# Slide 1\na\n# Slide 2\nb\n")

    def test_hidden_slide_marked(self):
        self.assertEqual(self.read_slide("", attributes='show="0"'), "# Slide 1 (hidden)\n")

    def test_speaker_notes_rendered(self):
        text = self.read_related_part("notesSlide", build_slide_paragraph("Pause"))
        self.assertEqual(text, "\n# notesSlide\nPause\n")

    def test_comments_rendered(self):
        text = self.read_related_part("comments", "<p:cm><p:text>Outdated</p:text></p:cm>")
        self.assertEqual(text, "\n# comments\nOutdated\n")

    def test_run_attributes_rendered(self):
        cases = {
            'baseline="30000"': "^(2)\n",
            'baseline="-25000"': "_(2)\n",
            'baseline="0" strike="noStrike"': "2\n",
            'strike="sngStrike"': "~~2~~\n",
        }
        for attributes, expected in cases.items():
            with self.subTest(attributes):
                xml = build_slide_paragraph("2", run_properties=f"<a:rPr {attributes}/>")
                self.assertEqual(self.read_slide(xml), expected)

    def test_symbol_font_is_not_content(self):
        properties = '<a:rPr><a:sym typeface="Wingdings"/></a:rPr>'
        self.assertEqual(self.read_slide(build_slide_paragraph("a", "", properties)), "a\n")

    def test_hyperlink_target_rendered(self):
        members = {"parts/_rels/0.xml.rels": build_relationships(("hyperlink", "https://a.test/"))}
        xml = build_slide_paragraph("a", "", '<a:rPr><a:hlinkClick r:id="r0"/></a:rPr>')
        self.assertEqual(self.read_slide(xml, extra_members=members), "a <https://a.test/>\n")

    def test_list_numbers_rendered(self):
        item = build_slide_paragraph("a", self.numbered)
        self.assertEqual(self.read_slide(item * 2), "1. a\n2. a\n")

    def test_list_restarts_in_each_shape(self):
        shape = f"<p:txBody><a:bodyPr/>{build_slide_paragraph('a', self.numbered)}</p:txBody>"
        self.assertEqual(self.read_slide(shape * 2), "1. a\n1. a\n")

    def test_list_restarts_after_plain_paragraph(self):
        item = build_slide_paragraph("a", self.numbered)
        text = self.read_slide(item + build_slide_paragraph("b") + item)
        self.assertEqual(text, "1. a\nb\n1. a\n")

    def test_merged_cell_keeps_columns(self):
        total, price = map(build_slide_paragraph, ("Total", "5"))
        row = f'<a:tc gridSpan="2">{total}</a:tc><a:tc hMerge="1"/><a:tc>{price}</a:tc>'
        self.assertEqual(self.read_slide(f"<a:tr>{row}</a:tr>"), "Total\t\t5\n")

    def test_fallback_not_repeated(self):
        paragraph = build_slide_paragraph("a")
        xml = f"<mc:Choice>{paragraph}</mc:Choice><mc:Fallback>{paragraph}</mc:Fallback>"
        self.assertEqual(self.read_slide(xml), "a\n")

    def test_image_reported(self):
        self.assertEqual(self.read_slide("<p:pic><a:blip/></p:pic>"), "[image]\n")


class ZipListingTest(ReaderTestCase):
    def test_listing_marked(self):
        result = self.read_content(build_zip(**{"content.xml": "<text/>"}))
        self.assertIn("only a listing", result.metadata["warning"])

    def test_unknown_main_part_listed(self):
        result = self.read_content(build_office_file("<VisioDocument/>"))
        self.assertIn("only a listing", result.metadata["warning"])

    def test_names_default_to_utf8(self):
        content = build_unflagged_zip("合同.txt", "utf-8")
        self.assertEqual(self.read_content(content).payload, "3 合同.txt\n")

    def test_encoding_selects_name_codec(self):
        content = build_unflagged_zip("合同.txt", "gbk")
        self.assertEqual(self.read_content(content, encoding="gbk").payload, "3 合同.txt\n")

    def test_invalid_name_suggests_encoding(self):
        self.assert_read_fails("Set `encoding`", build_unflagged_zip("合同.txt", "gbk"))


class DocumentLimitTest(ReaderTestCase):
    def test_text_size_limited(self):
        text = "x" * MIB
        documents = {
            "docx": build_docx(build_paragraph(text) * 17),
            "pptx": build_presentation(*[build_slide_paragraph(text)] * 17),
            "xlsx": build_workbook(
                '<row><c t="s"><v>0</v></c></row>' * 17, strings=[f"<t>{text}</t>"]
            ),
        }
        for extension, content in documents.items():
            with self.subTest(extension):
                self.assert_read_fails("16 MiB", content)

    def test_pdf_text_size_limited(self):
        self.write_script("pdftotext", f"yes | head -c {17 * MIB}")
        self.assert_read_fails("16 MiB", "%PDF-1.4\n")

    def test_element_count_limited(self):
        self.assert_read_fails("too large", build_docx(f"<w:p>{'<w:r/>' * 200_001}</w:p>"))

    def test_style_sheet_size_limited(self):
        styles = f"<w:styles>{'<w:style/>' * 200_001}</w:styles>"
        self.assert_read_fails(
            "too large", build_office_file("<w:document/>", [("styles", styles)])
        )

    def test_element_depth_limited(self):
        self.assert_read_fails("too large", build_docx("<w:p>" * 300 + "</w:p>" * 300))

    def test_deep_nesting_rendered(self):
        body = "<w:p>" * 190 + build_run("a") + "</w:p>" * 190
        self.assertEqual(self.read_content(build_docx(body)).payload.strip(), "a")

    def test_repeated_string_memory_bounded(self):
        row = "<row>" + '<c t="s"><v>0</v></c>' * 200 + "</row>"
        self.assert_read_fails("16 MiB", build_workbook(row, strings=[f"<t>{'x' * MIB}</t>"]))
        self.assertLess(self.read_process_status("VmHWM"), 150_000)


class DocumentSearchTest(ReaderTestCase):
    def find_lines(self, text, **arguments):
        return self.assert_call_succeeds("fs_find", text=text, **arguments).payload.splitlines()

    def test_every_format_searched(self):
        self.stub_pdftotext()
        phrase = "notice period"
        self.write_file(
            "a.docx", build_docx(f"<w:p>{build_run('not')}{build_run(phrase[3:])}</w:p>")
        )
        self.write_file("b.pdf", f"%PDF-1.4\n{phrase}\n\f")
        self.write_file("c.pptx", build_presentation(build_slide_paragraph(phrase)))
        self.write_file("d.txt", phrase)
        row = '<row><c t="s"><v>0</v></c></row>'
        self.write_file("e.xlsx", build_workbook(row, strings=[f"<t>{phrase}</t>"]))
        locations = [line.rpartition(":")[0] for line in self.find_lines(phrase)]
        self.assertEqual(locations, ["a.docx:1", "b.pdf:1", "c.pptx:2", "d.txt:1", "e.xlsx:2"])

    def test_markup_not_searched(self):
        self.write_file("a.docx", build_docx(build_paragraph("text")))
        self.assertEqual(self.find_lines("body"), [])

    def test_wrapped_pdf_phrase_found(self):
        self.stub_pdftotext()
        self.write_file("a.pdf", "%PDF-1.4\nthe    notice\n   period ends\n\f")
        [line] = self.find_lines("the notice period")
        self.assertStartsWith(line, "a.pdf:1:the notice period")

    def test_pdf_match_excludes_next_line(self):
        self.stub_pdftotext()
        self.write_file("a.pdf", "%PDF-1.4\nTotal\n1234567\n\f")
        self.assertEqual(self.find_lines("Total"), ["a.pdf:1:Total"])

    def test_unsearched_content_reported(self):
        self.stub_pdftotext()
        self.write_file("corrupt.docx", b"PK\3\4")
        self.write_file("partial.pdf", "%PDF-1.4\none\f\f")
        self.write_file("plain.zip", build_zip(a="needle"))
        skipped = self.assert_call_succeeds("fs_find", text="needle").metadata["skipped"]
        names = [entry.split()[0] for entry in skipped]
        self.assertEqual(names, ["corrupt.docx", "partial.pdf", "plain.zip"])

    def test_missing_pdftotext_reported(self):
        self.write_file("a.pdf", "%PDF-1.4\n")
        [entry] = self.assert_call_succeeds("fs_find", text="needle").metadata["skipped"]
        self.assertIn("pkg install poppler", entry)

    def test_unicode_form_ignored(self):
        forms = ("NFC", "NFD")
        for form in forms:
            text = unicodedata.normalize(form, "Müller 안녕")
            self.write_file(f"{form}.txt", text)
            self.write_file(f"{form}.docx", build_docx(build_paragraph(text)))
        for form, query in itertools.product(forms, ("Müller", "müller", "안녕")):
            with self.subTest(query, form=form):
                self.assertEqual(len(self.find_lines(unicodedata.normalize(form, query))), 4)


class FileSearchTest(GatewayTestCase):
    def write_dated_files(self):
        self.write_file("d/old", "123", "2024-01-01T10:00")
        self.write_file("d/e/new", "1", "2026-03-14T09:30")
        self.write_file("d/big", "12345", "2025-06-01")

    def test_find_sort_orders(self):
        self.write_dated_files()
        for sort, expected in {"newest": "d/e/new", "oldest": "d/old", "largest": "d/big"}.items():
            with self.subTest(sort):
                self.assertEqual(
                    self.list_result_names("fs_find", name="???", sort=sort, limit=1), [expected]
                )

    def test_list_sorts_by_size(self):
        self.write_dated_files()
        self.assertEqual(
            self.list_result_names("fs_list", path="d", sort="largest"), ["big", "old", "e"]
        )
        self.assertRegex(self.assert_call_succeeds("fs_list", sort="largest").payload, "^folder 9 ")

    def test_sorted_results_paginated(self):
        self.write_dated_files()
        pages = self.read_pages("fs_find", name="???", sort="oldest", limit=2)
        self.assertEqual(pages[1], "file 1 2026-03-14T09:30 d/e/new")

    def test_find_filters_by_time(self):
        self.write_dated_files()
        period = {"after": "2025-06-01", "before": "2026-03-14 09:30"}
        self.assertEqual(self.list_result_names("fs_find", **period), ["d/big"])

    def test_ambiguous_date_rejected(self):
        self.assert_call_fails("like 2026-03-14", "fs_find", after="01/02/2024")

    def test_directory_metadata_totals(self):
        self.write_dated_files()
        metadata = self.assert_call_succeeds("fs_metadata", path="d").metadata
        self.assertEqual([metadata["size"], metadata["count"]], [9, 3])

    def test_glob_special_characters(self):
        for name in ("a.jpg", "b.PNG", "invoice_2026.pdf", "scan[1].pdf", "{x,y}"):
            self.write_file(name)
        cases = {
            "*.{jpg,png}": ["a.jpg", "b.PNG"],
            "scan[1].pdf": ["scan[1].pdf"],
            "{x,y}": [],
            "*.{jpg, png}": ["a.jpg", "b.PNG"],
            "scan[1].{pdf}": [],
        }
        for glob, expected in cases.items():
            with self.subTest(glob):
                self.assertEqual(self.list_result_names("fs_find", name=glob), expected)

    def test_empty_result_suggests_glob(self):
        self.write_file("invoice_2026.pdf")
        self.assertIn(
            "*invoice*", self.assert_call_succeeds("fs_find", name="invoice").metadata["hint"]
        )

    def test_lowercase_text_ignores_case(self):
        self.write_file("a", "The Gate Code, ÉTÉ")
        for text, count in {"gate code": 1, "été": 1, "Gate code": 0}.items():
            with self.subTest(text):
                self.assertEqual(
                    len(self.assert_call_succeeds("fs_find", text=text).payload.splitlines()), count
                )

    def test_brace_expansion_limited(self):
        self.assert_call_fails("64 globs", "fs_find", name="{a,b}" * 50)

    def test_skipped_entries_reported(self):
        for directory in (".git", "p/node_modules/a/node_modules", "p/.trash", "p"):
            self.write_file(f"{directory}/f", "needle")
        self.write_file("binary", b"needle\0")
        self.write_file("report", build_docx("needle"))
        (self.root / "link").symlink_to("p")
        result = self.assert_call_succeeds("fs_find", text="needle")
        self.assertEqual(result.payload, "p/f:1:needle")
        skipped = [name.split()[0] for name in result.metadata["skipped"]]
        self.assertEqual(skipped, [".git", "link", "p/node_modules", "report", "binary"])

    def test_search_inside_excluded_directory(self):
        for directory in (".git", "p/node_modules/a/node_modules", "p/.trash"):
            self.write_file(f"{directory}/f")
        for path in (".git", "p/node_modules", "p/.trash"):
            with self.subTest(path):
                self.assertEqual(len(self.list_result_names("fs_find", path=path, name="f")), 1)

    def test_line_whole_at_block_boundary(self):
        for line_count in (131_068, 131_071):
            with self.subTest(line_count):
                self.write_file("a.txt", "a\n" * line_count + "needle and the rest\n")
                result = self.assert_call_succeeds("fs_find", text="needle")
                self.assertEqual(result.payload, f"a.txt:{line_count + 1}:needle and the rest")


class FileChangeTest(GatewayTestCase):
    def test_create_rejects_existing_file(self):
        self.assert_call_succeeds("fs_write", path="new/a", content="1\r\n")
        self.assert_call_fails("exists", "fs_write", path="new/a", content="2")

    def test_append_decodes_base64(self):
        self.write_file("new/a", "1\r\n")
        self.assertEqual((self.root / "new/a").read_bytes(), b"1\r\n")
        self.assertEqual(self.list_names(), ["new", "new/a"])
        self.assert_call_succeeds(
            "fs_write", path="new/a", content="Mg==", mode="append", encoding="base64"
        )
        self.assertEqual((self.root / "new/a").read_bytes(), b"1\r\n2")

    def test_overwrite_preserves_mode(self):
        self.write_file("new/a").chmod(0o751)
        self.assert_call_succeeds("fs_write", path="new/a", content="3", mode="overwrite")
        self.assertEqual((self.root / "new/a").stat().st_mode & 0o777, 0o751)

    def test_unencodable_content_rejected(self):
        self.assert_call_fails("base64", "fs_write", path="b", content="!", encoding="base64")
        self.assert_call_fails("ascii", "fs_write", path="b", content="é", encoding="ascii")
        self.assertEqual(self.list_names(), [])

    def test_append_rejects_other_encoding(self):
        self.write_file("a", "\ufeff가".encode("utf-16-be"))
        self.assert_call_fails(
            "BOM says utf-16", "fs_write", path="a", content="", mode="append", encoding="utf-8"
        )

    def test_append_preserves_byte_order(self):
        path = self.write_file("a", "\ufeff가".encode("utf-16-be"))
        self.assert_call_succeeds(
            "fs_write", path="a", content="나", mode="append", encoding="utf-16"
        )
        self.assertEqual(path.read_bytes(), "\ufeff가나".encode("utf-16-be"))

    def test_round_trip_keeps_single_bom(self):
        path = self.write_file("a", "\ufeff가나".encode("utf-16-be"))
        text = self.assert_call_succeeds("fs_read", path="a", encoding="utf-16").payload
        self.assert_call_succeeds(
            "fs_write", path="a", content=text, mode="overwrite", encoding="utf-16"
        )
        self.assertEqual(path.read_text(encoding="utf-16"), "가나")

    def test_edit_preserves_other_bytes(self):
        cases = [
            ("\ufeffa\r\nb\r\nc", "a\nb", "x\ny", "\ufeffx\r\ny\r\nc", "utf-8"),
            ("a\r\nb\r\n", "a", "x\ny", "x\r\ny\r\nb\r\n", "utf-8"),
            ("a\nb\r\nc\n", "a\nb", "x\ny", "x\ny\r\nc\n", "utf-8"),
            ("a\r\nb\r\nc\r\n", "a\r\nb", "a\nX\nb", "a\r\nX\r\nb\r\nc\r\n", "utf-8"),
            ("a\r\nb", "\r\n", "\n", "a\nb", "utf-8"),
            ("a\r\nb", "\n", "\r\n", "a\r\nb", "utf-8"),
            (
                "x" * (sully_mcp.BLOCK_SIZE - 2) + "a\r\nb",
                "a\nb",
                "",
                "x" * (sully_mcp.BLOCK_SIZE - 2),
                "utf-8",
            ),
            ("\ufeff가\r\n", "가", "나", "\ufeff나\r\n", "utf-16-be"),
            ("a.*b", ".*", r"\1$&\g<0>", r"a\1$&\g<0>b", "utf-8"),
            ("你好\r\n世界", "世界", "中国", "你好\r\n中国", "gbk"),
        ]
        for before, old, new, after, codec in cases:
            with self.subTest(before):
                (path := self.write_file("a", before.encode(codec))).chmod(0o755)
                self.assert_call_succeeds("fs_edit", path="a", old=old, new=new, encoding=codec)
                self.assertEqual(path.read_bytes(), after.encode(codec))
                self.assertEqual(path.stat().st_mode & 0o777, 0o755)

    def test_edit_requires_known_encoding(self):
        self.write_file("a", "你好\r\n中国".encode("gbk"))
        self.assert_call_fails("`encoding`", "fs_edit", path="a", old="\n", new="")

    def test_edit_requires_unique_match(self):
        self.write_file("a", "x x ooo")
        for old, error_pattern in (
            ("x", "2 matches"),
            ("oo", "2 matches"),
            ("y", "not found"),
            ("", "empty"),
        ):
            with self.subTest(old):
                self.assert_call_fails(error_pattern, "fs_edit", path="a", old=old, new="z")

    def test_edit_replaces_all_matches(self):
        path = self.write_file("a", "x x ooo")
        self.assertEqual(
            self.assert_call_succeeds("fs_edit", path="a", old="x", new="z", all=True).metadata[
                "replaced"
            ],
            2,
        )
        self.assertEqual(path.read_text(), "z z ooo")

    def test_concurrent_changes_all_persist(self):
        path = self.write_file("a", "".join(f"<{n}>" for n in range(30)))

        def change_file(n):
            self.assert_call_succeeds("fs_edit", path="a", old=f"<{n}>", new=f"[{n}]")
            self.assert_call_succeeds("fs_write", path="a", content="!", mode="append")

        map_in_parallel(change_file, range(30))
        self.assertEqual(path.read_text(), "".join(f"[{n}]" for n in range(30)) + "!" * 30)

    def test_failed_write_preserves_file(self):
        path = self.write_file("a", "old")
        self.write_file("big", bytes(200_000))
        resource.prlimit(self.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        for mode in ("overwrite", "append"):
            with self.subTest(mode):
                self.assert_call_fails(
                    "too large", "fs_write", path="a", content="x" * 200_000, mode=mode
                )
        self.assert_call_fails("too large", "fs_edit", path="a", old="l", new="x" * 200_000)
        self.assert_call_fails(
            "too large", "fs_copy", source="big", destination="a", overwrite=True
        )
        self.assertEqual(path.read_text(), "old")
        self.assertEqual(self.list_names(), ["a", "big"])

    def test_conflicting_destination_rejected(self):
        for name in ("a", "b", "d/x", "e/y"):
            self.write_file(name, name)
        for tool in ("fs_copy", "fs_move"):
            with self.subTest(tool):
                self.assert_call_fails("overwrite", tool, source="a", destination="b")
                self.assert_call_fails(
                    "never merged", tool, source="d", destination="e", overwrite=True
                )
                self.assert_call_fails(
                    "never merged", tool, source="a", destination="e", overwrite=True
                )
                self.assert_call_fails("names a directory", tool, source="a", destination="docs/")
                self.assert_call_fails("inside", tool, source="d", destination="d/deeper")
                self.assert_call_fails(
                    "source", tool, source="a", destination="./a", overwrite=True
                )
        self.assertEqual(self.list_names(), ["a", "b", "d", "d/x", "e", "e/y"])

    def test_copy_creates_parent_directories(self):
        self.write_file("d/x")
        self.assert_call_succeeds("fs_copy", source="d", destination="f/g")
        self.assertEqual(self.list_names(), ["d", "d/x", "f", "f/g", "f/g/x"])

    def test_move_overwrites_on_request(self):
        self.write_file("a", "a")
        self.write_file("b", "b")
        self.assert_call_succeeds("fs_move", source="a", destination="b", overwrite=True)
        self.assertEqual(self.list_names(), ["b"])
        self.assertEqual((self.root / "b").read_text(), "a")

    def test_pattern_conflict_moves_nothing(self):
        for name in ("a.jpg", "b.JPG", "c.txt", "to/b.JPG"):
            self.write_file(name)
        self.assert_call_fails(
            "b.JPG.* exists", "fs_move", source=".", destination="to", pattern="*.jpg"
        )
        self.assertEqual(self.list_names(), ["a.jpg", "b.JPG", "c.txt", "to", "to/b.JPG"])

    def test_unmatched_pattern_rejected(self):
        self.write_file("a.jpg")
        self.write_file("to/b.JPG")
        for pattern in ("*.png", "b.jpg"):
            with self.subTest(pattern):
                self.assert_call_fails(
                    "Nothing", "fs_move", source=".", destination="new", pattern=pattern
                )

    def test_pattern_ignores_case(self):
        for name in ("a.jpg", "b.JPG", "c.txt", "to/b.JPG"):
            self.write_file(name)
        self.assertEqual(
            self.assert_call_succeeds(
                "fs_move", source=".", destination="new", pattern="*.jpg"
            ).metadata["count"],
            2,
        )
        self.assertEqual(self.list_names("new"), ["new/a.jpg", "new/b.JPG"])

    def test_copy_keeps_symlink_name(self):
        self.write_file("other/notes", "linked")
        self.write_file("to/notes", "precious")
        (self.root / "latest.txt").symlink_to("other/notes")
        self.assert_call_succeeds(
            "fs_copy", source=".", destination="to", pattern="*.txt", overwrite=True
        )
        self.assertEqual(
            [(self.root / "to" / x).read_text() for x in ("notes", "latest.txt")],
            ["precious", "linked"],
        )

    def test_delete_moves_to_trash(self):
        trash_paths = []
        for text in ("first", "second"):
            self.write_file("a", text)
            trash_paths.append(self.assert_call_succeeds("fs_delete", path="a").metadata["path"])
        self.assertEqual([(self.root / x).read_text() for x in trash_paths], ["first", "second"])

    def test_delete_rejects_invalid_path(self):
        self.assert_call_fails("root", "fs_delete", path=".")
        self.assert_call_fails("No such file", "fs_delete", path="a")

    def test_mkdir_limits_depth(self):
        self.assert_call_fails("200 directories", "fs_mkdir", path="a/" * 1200)

    def test_trash_deletion_is_final(self):
        self.assert_call_succeeds("fs_mkdir", path="d/e/f")
        (self.root / "d/e").chmod(0o555)
        self.assert_call_succeeds("fs_delete", path=".", pattern="*")
        self.run_cli("allow", "purge")
        self.assertTrue(self.assert_call_succeeds("fs_delete", path=".trash").metadata["final"])
        self.assertEqual(self.list_names(), [])

    def test_write_preserves_text_format(self):
        for codec, bom in (("utf-8", ""), ("utf-8", "\ufeff"), ("utf-16-be", "\ufeff")):
            with self.subTest(codec=codec, bom=bom):
                path = self.write_file("a.csv", f"{bom}a\r\nb\r\n".encode(codec))
                self.assert_call_succeeds(
                    "fs_write", path="a.csv", content="가\nb\r\n", mode="overwrite"
                )
                self.assert_call_succeeds("fs_write", path="a.csv", content="c\n", mode="append")
                self.assertEqual(path.read_bytes(), f"{bom}가\r\nb\r\nc\r\n".encode(codec))

    def test_explicit_encoding_writes_verbatim(self):
        path = self.write_file("a.csv", "\ufeffa\r\nb\r\n".encode("utf-16-be"))
        self.assert_call_succeeds(
            "fs_write", path="a.csv", content="as\ngiven", mode="overwrite", encoding="utf-8"
        )
        self.assertEqual(path.read_bytes(), b"as\ngiven")

    def test_write_requires_known_encoding(self):
        self.write_file("a.csv", b"x" * 2_000_000 + "é".encode("latin-1"))
        for mode in ("overwrite", "append"):
            with self.subTest(mode):
                self.assert_call_fails(
                    "offset 2000000.*`encoding`", "fs_write", path="a.csv", content="", mode=mode
                )

    def test_read_only_file_protected(self):
        self.write_file("a")
        self.write_file("locked", "old").chmod(0o444)
        for tool in ("fs_copy", "fs_move"):
            self.assert_call_fails(
                "read-only", tool, source="a", destination="locked", overwrite=True
            )
        self.assert_call_fails("read-only", "fs_write", path="locked", content="", mode="append")
        self.assert_call_fails("read-only", "fs_edit", path="locked", old="old", new="")

    def test_edit_mismatch_explained(self):
        self.write_file("a", "one\n\tif x:\nprice\u00a0list\nzero\u200bwidth  \nit\u2019s\none\n")
        cases = {
            "one\n    if x:": "Line 2 .*TAB",
            "price list": "Line 3 .*NO-BREAK SPACE",
            "zerowidth": "Line 4 .*ZERO WIDTH SPACE",
            "width\nit\u2019s": "line 4, .*ends of lines",
            "it's": "Line 5 .*QUOTATION MARK",
            "one": "2 matches, on lines 1, 6",
        }
        for old, error_pattern in cases.items():
            with self.subTest(old):
                self.assert_call_fails(error_pattern, "fs_edit", path="a", old=old, new="")

    @skip_autostart
    def test_edit_detects_concurrent_write(self):
        self.start_daemon("""
def fsync_as_another_program_appends(fd):
    with open(os.path.expanduser("~/sully/log"), "a") as file:
        file.write("theirs")
os.fsync = fsync_as_another_program_appends
""")
        path = self.write_file("log", "old ")
        self.assert_call_fails("Another program", "fs_edit", path="log", old="old", new="new")
        self.assertRegex(path.read_text(), "^old (theirs)+$")
        self.assertEqual(self.assert_call_succeeds("fs_undo").metadata["total"], 0)

    def test_literal_name_precedes_glob(self):
        for name in ("scan [1].pdf", "scan [1] b.pdf", "scan 1.pdf", "x.jpg", "y.png"):
            self.write_file(name)
        cases = {
            "scan [1].pdf": ["scan [1].pdf"],
            "scan [1]*": ["scan [1] b.pdf"],
            "*.{jpg,png}": ["x.jpg", "y.png"],
        }
        for pattern, expected in cases.items():
            with self.subTest(pattern):
                self.assertEqual(
                    self.assert_call_succeeds("fs_delete", path=".", pattern=pattern).metadata[
                        "first"
                    ],
                    expected,
                )
        self.assertEqual(self.list_names(), ["scan 1.pdf"])

    def test_rename_template_sorts_files(self):
        self.write_file("in/B.JPG", "b", "2026-03-14")
        self.write_file("in/{name}", "n", "2025-12-31")
        sort_arguments = {
            "source": "in",
            "destination": "in",
            "rename": "{ext}/{year}-{month}/{name}",
        }
        self.assert_call_succeeds("fs_move", pattern="*", **sort_arguments)
        files = [name for name in self.list_names() if name.count("/") == 3]
        self.assertEqual(files, ["in/jpg/2026-03/B.JPG", "in/none/2025-12/{name}"])

    def test_rename_detects_file_conflict(self):
        sort_arguments = {
            "source": "in",
            "destination": "in",
            "rename": "{ext}/{year}-{month}/{name}",
        }
        self.write_file("in/a.jpg")
        self.write_file("in/new.pdf")
        self.write_file("in/pdf")
        self.assert_call_fails("Not a directory.*in/pdf", "fs_move", pattern="*", **sort_arguments)

    def test_extension_template_skips_directories(self):
        for name in ("in/jpg/b.jpg", "in/none/c", "in/a.jpg", "in/new.pdf"):
            self.write_file(name)
        sort_arguments = {
            "source": "in",
            "destination": "in",
            "rename": "{ext}/{year}-{month}/{name}",
        }
        again = self.assert_call_succeeds("fs_move", pattern="*", **sort_arguments)
        self.assertEqual(again.payload, "skipped in/jpg\nskipped in/none")

    def test_rename_template_numbers_files(self):
        for n in range(12):
            self.write_file(f"photos/{n}.jpg", str(n), f"2026-01-{20 - n:02}")
        number_arguments = {
            "pattern": "*",
            "rename": "{day}_{n}_{stem}.{ext}",
            "before": "2026-01-20",
        }
        self.assert_call_succeeds(
            "fs_copy", source="photos", destination="trip", **number_arguments
        )
        self.assertEqual(self.list_names("trip")[::10], ["trip/09_01_11.jpg", "trip/19_11_1.jpg"])

    def test_rejected_call_changes_nothing(self):
        for name in ("in/1.jpg", "in/2.jpg"):
            self.write_file(name)
        cases = {
            "same.jpg": "collide",
            "../{name}": "not a path below",
            "/{name}": "not a path below",
            "{n:03}": "no {n:03}",
            "{name.__class__}{0}": "no {0}",
            ".git/{name}": "protected",
            "x" * 300 + "{n}": "too long",
        }
        for rename, error_pattern in cases.items():
            with self.subTest(rename):
                arguments = {"pattern": "*", "rename": rename, "overwrite": True}
                self.assert_call_fails(
                    re.escape(error_pattern), "fs_move", source="in", destination="p/q", **arguments
                )
        self.assert_call_fails("need pattern", "fs_delete", path="in", before="2030-01-01")
        self.assert_call_fails(
            "needs pattern", "fs_move", source="in", destination="out", rename="{n}"
        )
        self.assert_call_fails("base64", "fs_write", path="p/q/r", content="!", encoding="base64")
        self.assertEqual(sorted(os.listdir(self.root)), ["in"])

    def test_deep_trash_deleted(self):
        fd = os.open(self.write_file(".trash/a").parent, os.O_RDONLY)
        for _ in range(1200):
            os.mkdir("deeper", dir_fd=fd)
            parent_fd, fd = fd, os.open("deeper", os.O_RDONLY, dir_fd=fd)
            os.close(parent_fd)
        os.close(fd)
        self.run_cli("allow", "purge")
        self.assert_call_succeeds("fs_delete", path=".trash")
        self.assertEqual(os.listdir(self.root), [])

    def test_time_filter_skips_directories(self):
        self.write_file("old", modified="2020-01-01")
        os.utime(self.write_file("folder/new").parent, (0, 0))
        self.assert_call_succeeds("fs_delete", path=".", pattern="*", before="2021-01-01")
        self.assertEqual(
            self.assert_call_succeeds("fs_delete", path=".", pattern="*").metadata["first"],
            ["folder/"],
        )


class UndoTest(GatewayTestCase):
    def undo_change(self, result):
        return self.assert_call_succeeds("fs_undo", change=result.metadata["change"])

    def test_undo_survives_kill(self):
        diary = self.write_file("x/diary", "dear diary\n" * 4000)
        overwrite_result = self.assert_call_succeeds(
            "fs_write", path="x/diary", content="one page", mode="overwrite"
        )
        (backup,) = self.root.glob(".trash/*/x/diary")
        self.assertEqual(backup.read_text(), "dear diary\n" * 4000)
        self.kill_daemon()
        self.start_daemon()
        self.assertEqual(
            json.loads(self.assert_call_succeeds("fs_undo").payload)["change"],
            overwrite_result.metadata["change"],
        )
        self.undo_change(overwrite_result)
        self.assertEqual(diary.read_text(), "dear diary\n" * 4000)

    def test_repeated_undo_rejected(self):
        self.write_file("diary", "old")
        overwrite_result = self.assert_call_succeeds(
            "fs_write", path="diary", content="one page", mode="overwrite"
        )
        self.undo_change(overwrite_result)
        self.assert_call_fails(
            "undone already", "fs_undo", change=overwrite_result.metadata["change"]
        )

    def test_undo_is_undoable(self):
        diary = self.write_file("diary", "old")
        overwrite_result = self.assert_call_succeeds(
            "fs_write", path="diary", content="one page", mode="overwrite"
        )
        self.undo_change(self.undo_change(overwrite_result))
        self.assertEqual(diary.read_text(), "one page")

    def test_owner_undoes_without_daemon(self):
        for n in range(300):
            self.write_file(f"in/{n}.txt")
        before = self.list_names()
        with self.use_token(self.pair_client("notes")):
            moved = self.assert_call_succeeds(
                "fs_move", source="in", destination="a/b", pattern="*", rename="{n}/x"
            )
        self.run_cli("stop")
        self.assertRegex(
            self.run_cli("undo").stdout,
            rf"{moved.metadata['change']}\n  notes fs_move: in, to a/b, count 300",
        )
        self.run_cli("undo", moved.metadata["change"][-6:])
        self.assertEqual(self.list_names(), before)

    @skip_autostart
    def test_change_id_rejects_path(self):
        self.run_cli("setup")
        self.assertIn("no change", self.run_cli("undo", "../config.lock", exit_code=1).stderr)

    def test_partial_undo_skips_conflicts(self):
        for name in ("in/gone", "in/edited", "in/plain"):
            self.write_file(name, "new")
        self.write_file("to/edited", "old")
        moved = self.assert_call_succeeds(
            "fs_move", source="in", destination="to", pattern="*", overwrite=True
        )
        (self.root / "to/gone").unlink()
        self.write_file("to/edited", "the owner's")
        self.assert_call_fails("With partial", "fs_undo", change=moved.metadata["change"])

        message = self.run_cli("undo", "last", "--partial").stdout
        self.assertIn("'to/gone' no longer exists", message)
        self.assertEqual(self.list_names(), ["in", "in/plain", "to", "to/edited"])
        self.assertEqual((self.root / "to/edited").read_text(), "the owner's")
        old_version = re.search("old version is '(.*?)'", message)[1]
        self.assertEqual((self.root / old_version).read_text(), "old")

    def test_copy_excludes_trash(self):
        self.write_file("d/.trash/1/deleted")
        self.write_file("d/kept")
        self.assertEqual(
            self.assert_call_succeeds("fs_copy", source="d", destination="e").payload,
            "skipped d/.trash",
        )
        self.assertEqual(os.listdir(self.root / "e"), ["kept"])

    def test_undo_detects_replaced_directory(self):
        self.write_file("a/mine")
        moved = self.assert_call_succeeds("fs_move", source="a", destination="b")
        self.assert_call_succeeds("fs_delete", path="b")
        self.write_file("b/other")
        self.assert_call_fails("'b' has changed since", "fs_undo", change=moved.metadata["change"])

    def test_undo_detects_modified_file(self):
        self.write_file("a", "old")
        edit = self.assert_call_succeeds("fs_edit", path="a", old="old", new="new")
        self.write_file("a", "own")
        message = self.assert_call_fails(
            "'a' has changed since", "fs_undo", change=edit.metadata["change"]
        ).text
        self.assertEqual(
            (self.root / re.search("version is '(.*)'", message)[1]).read_text(), "old"
        )

    def test_undo_detects_modified_directory(self):
        for name in ("d/1", "d/2"):
            self.write_file(name)
        copy = self.assert_call_succeeds("fs_copy", source="d", destination="e")
        self.write_file("e/3", "the owner's")
        self.assert_call_fails("'e' has changed", "fs_undo", change=copy.metadata["change"])

    def test_undo_detects_recreated_file(self):
        for name in ("d/1", "d/2"):
            self.write_file(name)
        delete = self.assert_call_succeeds("fs_delete", path="d", pattern="*")
        self.write_file("d/1", "the owner's")
        self.assert_call_fails("'d/1' exists again", "fs_undo", change=delete.metadata["change"])
        self.assertEqual(self.list_names("d"), ["d/1"])

    def test_undo_requires_allowed_root(self):
        (self.home / "other").mkdir()
        self.run_cli("allow", "~/other")
        outside = self.assert_call_succeeds("fs_write", path="~/other/a", content="x")
        self.run_cli("deny", "~/other")
        self.assert_call_fails("outside the roots", "fs_undo", change=outside.metadata["change"])

    def test_undo_rejects_escaping_symlink(self):
        self.write_file("d/planted")
        delete = self.assert_call_succeeds("fs_delete", path="d/planted")
        (self.root / "d").rmdir()
        (self.root / "d").symlink_to(self.home)
        self.assert_call_fails("now a symlink", "fs_undo", change=delete.metadata["change"])
        self.assertFalse((self.home / "planted").exists())

    def list_trash_initials(self):
        return sorted(path.read_text()[:1] for path in self.root.glob(".trash/*/?"))

    @skip_autostart
    def test_pruning_follows_no_symlink(self):
        self.start_daemon("sully_mcp.MIN_KEPT_CHANGES = 1")
        self.write_file("a")
        change = self.assert_call_succeeds("fs_edit", path="a", old="x", new="y").metadata["change"]
        (self.home / "a").write_text("the owner's")
        shutil.rmtree(self.root / ".trash" / change)
        (self.root / ".trash" / change).symlink_to(self.home)
        self.assert_call_succeeds("fs_mkdir", path="next")
        self.assertEqual((self.home / "a").read_text(), "the owner's")

    def test_interrupted_change_undoable(self):
        for when in ("before", "after"):
            with self.subTest(when):
                self.restart_daemon(f"""
def replace(source, target, rename=os.replace):
    if {when == "after"} or not target.endswith("to/2"):
        rename(source, target)
    if target.endswith("to/2"):
        os.kill(os.getpid(), signal.SIGKILL)
os.replace = replace
""")
                for name in "123":
                    self.write_file(name)
                with self.assertRaises(ConnectionError):
                    self.call_tool("fs_move", source=".", destination="to", pattern="?")
                self.restart_daemon("")
                (change,) = self.assert_call_succeeds("fs_undo").payload.splitlines()[:1]
                self.assert_call_succeeds("fs_undo", change=json.loads(change)["change"])
                self.assertEqual(self.list_names(), ["1", "2", "3"])

    def test_trash_preserves_paths(self):
        for directory in "xy":
            self.write_file(f"{directory}/n.txt")
            result = self.assert_call_succeeds("fs_delete", path=f"{directory}/n.txt")
            self.assertRegex(result.metadata["path"], rf"^.trash/[^/]+/{directory}/n.txt$")
        self.assertIn("freed only", result.metadata["note"])

    def test_trash_ignored_by_git(self):
        self.assert_call_succeeds("fs_delete", path=self.write_file("a").name)
        self.assertEqual((self.root / ".trash/.gitignore").read_text(), "*\n")

    def test_interrupted_undo_resumable(self):
        for name in ("from/a", "from/b", "to/a", "to/b"):
            self.write_file(name, name)
        moved = self.assert_call_succeeds(
            "fs_move", source="from", destination="to", pattern="*", overwrite=True
        )
        self.restart_daemon("""
def replace(source, target, rename=os.replace):
    if target.endswith("sully/to/a"):
        os.kill(os.getpid(), signal.SIGKILL)
    rename(source, target)
os.replace = replace
""")
        self.assertRaises(ConnectionError, self.undo_change, moved)
        self.restart_daemon("")
        self.undo_change(moved)
        for name in ("from/a", "from/b", "to/a", "to/b"):
            self.assertEqual((self.root / name).read_text(), name)

    def test_trash_rejects_writes(self):
        self.write_file("a")
        self.assert_call_fails("Only fs_delete", "fs_move", source="a", destination=".trash")
        edit = self.assert_call_succeeds("fs_edit", path="a", old="x", new="y")
        backup = f".trash/{edit.metadata['change']}/a"
        self.assert_call_fails(
            "Only fs_delete", "fs_write", path=backup, content="forged", mode="overwrite"
        )

    def test_backup_can_be_copied(self):
        self.write_file("a")
        edit = self.assert_call_succeeds("fs_edit", path="a", old="x", new="y")
        backup = f".trash/{edit.metadata['change']}/a"
        self.assert_call_succeeds("fs_copy", source=backup, destination="rescued")
        self.assertEqual((self.root / "rescued").read_text(), "x")


class SharedStorageTest(GatewayTestCase):
    grants = ("storage",)
    patch = (
        TWO_FILE_SYSTEMS_PATCH
        + """
def raise_permission_error(*_, **__):
    raise PermissionError(errno.EPERM, "Operation not permitted")
def replace_unless_only_the_case_differs(source, target, rename=os.replace):
    if source.lower() != target.lower():
        rename(source, target)
os.chmod = raise_permission_error
os.utime = raise_permission_error
os.replace = replace_unless_only_the_case_differs
"""
    )

    def test_missing_storage_names_setup(self):
        self.assert_call_fails("termux-setup-storage", "fs_list", path="~/storage/shared")

    def test_transfer_across_file_systems(self):
        shared = self.create_shared_storage()
        self.write_file("d/e/a", "text")
        self.assert_call_succeeds("fs_copy", source="d/e/a", destination="~/storage/shared/a")
        self.assert_call_succeeds("fs_move", source="d", destination="~/storage/shared/d")
        self.assert_call_succeeds("fs_edit", path="~/storage/shared/d/e/a", old="text", new="new")
        self.assertEqual((shared / "d/e/a").read_text(), "new")
        self.assertEqual(self.list_names(), [])

    def test_delete_uses_storage_trash(self):
        (self.create_shared_storage() / "a").touch()
        self.assertIn(
            "emulated/0/.trash/",
            self.assert_call_succeeds("fs_delete", path="~/storage/shared/a").metadata["path"],
        )

    def test_failed_move_leaves_source(self):
        shared = self.create_shared_storage()
        os.mkfifo(self.write_file("f/a").with_name("pipe"))
        self.assert_call_fails(
            "nothing was moved", "fs_move", source="f", destination="~/storage/shared/f"
        )
        self.assertEqual(os.listdir(shared), [])

    def test_storage_requires_grant(self):
        (self.create_shared_storage() / "a").touch()
        self.run_cli("deny", "storage")
        self.assert_call_fails("allow storage", "fs_read", path="~/storage/shared/a")

    def test_symlink_root_is_directory(self):
        shared = self.create_shared_storage()
        root = "~/storage/shared"
        self.write_file("a.txt")
        self.assert_call_succeeds("fs_copy", source=".", destination=f"{root}/", pattern="*.txt")
        self.assert_call_succeeds(
            "fs_move", source=root, destination=root, pattern="*", rename="{ext}/{name}"
        )
        self.assertEqual(os.listdir(shared / "txt"), ["a.txt"])

    def test_symlink_root_protected(self):
        self.create_shared_storage()
        root = "~/storage/shared"
        self.write_file("a.txt")
        self.assert_call_fails("is a root", "fs_move", source=root, destination="elsewhere")
        self.assert_call_fails("is a root", "fs_move", source="a.txt", destination=root)
        self.assert_call_fails("is a root", "fs_delete", path=root)

    def test_glob_path_needs_pattern(self):
        self.create_shared_storage()
        self.assert_call_fails("needs `pattern`", "fs_delete", path="~/storage/shared/*.pdf")

    def test_storage_requires_client_scope(self):
        self.create_shared_storage()
        with self.use_token(self.pair_client("notes", "files")):
            self.assert_call_fails("not given storage", "fs_list", path="~/storage/shared")

    def test_case_only_rename(self):
        shared = self.create_shared_storage()
        (shared / "photo.jpg").write_text("x")
        self.assert_call_succeeds(
            "fs_move", source=f"{shared}/photo.jpg", destination=f"{shared}/Photo.JPG"
        )
        self.assertEqual(os.listdir(shared), ["Photo.JPG"])

    def test_reserved_character_rejected(self):
        shared = self.create_shared_storage()
        for path in ("notes 10:30.txt", "10:30/notes.txt"):
            with self.subTest(path):
                self.assert_call_fails(
                    "not allow ':'", "fs_write", path=f"{shared}/{path}", content="x"
                )
                self.assert_call_succeeds("fs_write", path=path, content="x")
        self.assertEqual(os.listdir(shared), [])

    def test_case_conflict_rejected(self):
        shared = self.create_shared_storage()
        for name in ("a.txt", "A.txt"):
            self.write_file(f"twins/{name}")
        self.assert_call_fails(
            "collide", "fs_copy", source="twins", destination=str(shared), pattern="*"
        )
        self.assertEqual(os.listdir(shared), [])


class TrashTestCase(GatewayTestCase):
    def delete_file(self, name, data="photo"):
        """Create and delete a file, and return its path in the trash."""
        path = self.write_file(name, data)
        result = self.assert_call_succeeds("fs_delete", path=str(path))
        return self.root / result.metadata["path"]

    def overwrite_file(self, name, content="new"):
        """Return the change id."""
        result = self.assert_call_succeeds("fs_write", path=name, content=content, mode="overwrite")
        return result.metadata["change"]

    def list_change_ids(self):
        return [row["change"] for row in self.call_admin("changes.list")["changes"]]

    def allow_directory(self, path):
        path.mkdir(parents=True)
        self.run_cli("allow", path)

    def age_change(self, change_id, days):
        """Rewrite a stored change as if it were `days` old, restart, and return its new id."""
        self.terminate_daemon()
        timestamp = time.time() - days * 86400
        new_id = time.strftime("%Y%m%d-%H%M%S", time.localtime(timestamp)) + change_id[-7:]
        (journal,) = self.data_directory.glob(f"changes/{change_id}*")
        header, _, entries = journal.read_text().replace(change_id, new_id).partition("\n")
        journal.write_text(json.dumps(json.loads(header) | {"time": timestamp}) + "\n" + entries)
        journal.rename(journal.with_name(journal.name.replace(change_id, new_id)))
        for directory in list(self.root.glob(f".trash/{change_id}")):
            directory.rename(directory.with_name(new_id))
        self.start_daemon()
        return new_id


class PurgeGrantTest(TrashTestCase):
    def assert_purge_denied(self, trashed_file, tool, /, **arguments):
        self.assert_call_fails("purge", tool, **arguments)
        self.assertEqual(trashed_file.read_text(), "photo")

    def test_delete_requires_grant(self):
        photo = self.delete_file("photos/a.jpg")
        paths = [".trash", ".trash/", "./.trash/.", "photos/../.trash", "~/sully/.trash"]
        for path in [*paths, str(photo), str(photo.parent), f"{photo.parent}/.."]:
            with self.subTest(path):
                self.assert_purge_denied(photo, "fs_delete", path=path)

    def test_pattern_in_trash_requires_grant(self):
        photo = self.delete_file("a.jpg")
        for pattern in ("*", "**/*.jpg", "*/a.jpg"):
            with self.subTest(pattern):
                self.assert_purge_denied(photo, "fs_delete", path=".trash", pattern=pattern)

    def test_pattern_never_selects_trash(self):
        self.run_cli("allow", "purge")
        photo = self.delete_file("a.jpg")
        for pattern in ("*", ".*", ".trash", ".TRASH/*", "**/*", "{.trash,b}", ".*/**/*.jpg"):
            with self.subTest(pattern):
                self.call_tool("fs_delete", path=".", pattern=pattern)
                self.assertEqual(photo.read_text(), "photo")

    def test_move_requires_grant(self):
        photo = self.delete_file("a.jpg")
        selections = [{"source": path} for path in (".trash", str(photo.parent), str(photo))]
        for selection in [*selections, {"source": ".trash", "pattern": "**/*.jpg"}]:
            with self.subTest(selection):
                self.assert_purge_denied(photo, "fs_move", destination="out", **selection)

    def test_trashed_file_not_replaceable(self):
        photo = self.delete_file("a.jpg")
        self.write_file("in/a.jpg", "other")
        (self.root / "link").symlink_to(photo)
        by_path = {"source": "in/a.jpg", "destination": str(photo), "overwrite": True}
        by_pattern = by_path | {"source": "in", "destination": str(photo.parent), "pattern": "*"}
        calls = [
            *itertools.product(("fs_move", "fs_copy"), (by_path, by_pattern)),
            ("fs_edit", {"path": "link", "old": "photo", "new": ""}),
            ("fs_write", {"path": "link", "content": "", "mode": "overwrite"}),
        ]
        for tool, arguments in calls:
            with self.subTest(tool, **arguments):
                self.assert_call_fails(r"\.trash", tool, **arguments)
                self.assertEqual(photo.read_text(), "photo")

    def test_symlink_route_requires_grant(self):
        photo = self.delete_file("a.jpg")
        (self.root / "link").symlink_to(".trash")
        path = f"link/{photo.parent.name}"
        self.assert_purge_denied(photo, "fs_delete", path=path)
        self.assert_purge_denied(photo, "fs_delete", path="link", pattern="*")
        self.assert_purge_denied(photo, "fs_move", source=path, destination="out")

    def test_deleting_symlink_keeps_trash(self):
        photo = self.delete_file("a.jpg")
        for path in ("link", "link/"):
            with self.subTest(path):
                (self.root / "link").symlink_to(".trash")
                self.assert_call_succeeds("fs_delete", path=path)
                self.assertEqual(photo.read_text(), "photo")

    def test_other_spelling_requires_grant(self):
        for name in (".TRASH", ".Trash", ".tra\u200bsh", "vault/.trash"):
            with self.subTest(name):
                photo = self.write_file(f"{name}/a.jpg", "photo")
                self.assert_purge_denied(photo, "fs_delete", path=name)
                self.assert_purge_denied(photo, "fs_delete", path=str(photo))

    def test_nested_root_requires_grant(self):
        self.allow_directory(self.root / "projects/inner")
        photo = self.delete_file("projects/inner/a.jpg")
        self.assertTrue(photo.is_relative_to(self.root / "projects/inner/.trash"))
        self.assert_purge_denied(photo, "fs_delete", path="projects/inner/.trash")
        self.assert_purge_denied(photo, "fs_move", source="projects/inner/.trash", destination="x")

    def test_parent_of_nested_trash_kept(self):
        self.allow_directory(self.root / "projects/inner")
        photo = self.delete_file("projects/inner/a.jpg")
        for path in ("projects", "projects/inner"):
            with self.subTest(path):
                self.assert_call_fails("root", "fs_delete", path=path)
                self.assertTrue(photo.exists())

    def test_restricted_client_denied(self):
        self.run_cli("allow", "purge")
        photo = self.delete_file("a.jpg")
        with self.use_token(self.pair_client("notes", "files")):
            self.assert_purge_denied(photo, "fs_delete", path=".trash")

    def test_profile_argument_requires_grant(self):
        photo = self.delete_file("a.jpg")
        (self.root / "link").symlink_to(".trash")
        fields = {"cwd": "~/sully", "allowArgs": True, "trustRoots": True}
        self.call_admin("profiles.upsert", id="rm", command="rm", args=["-r"], **fields)
        for argument in (".trash", str(photo), f"link/{photo.parent.name}", "of=.trash/x"):
            with self.subTest(argument):
                self.assert_purge_denied(photo, "profile_rm", args=[argument])

    def test_allow_all_omits_grant(self):
        self.run_cli("allow", "all")
        self.assert_purge_denied(self.delete_file("a.jpg"), "fs_delete", path=".trash")

    def test_grant_covers_nested_root(self):
        self.allow_directory(self.root / "inner")
        self.run_cli("allow", "purge")
        self.delete_file("inner/a.jpg")
        self.assert_call_succeeds("fs_delete", path="inner/.trash")
        self.assertEqual(list(self.root.rglob("a.jpg")), [])

    def test_delete_result_names_owner_command(self):
        result = self.assert_call_succeeds("fs_delete", path=self.write_file("a").name)
        self.assertIn("trash --empty", result.text)
        self.assertNotIn("fs_delete", result.text)


class TrashCommandTest(TrashTestCase):
    def test_list_shows_each_size(self):
        self.allow_directory(self.home / "other")
        files = [self.delete_file("a", "x" * 1234), self.delete_file("../other/b", "x" * 567)]
        output = self.run_cli("trash").stdout
        self.assertRegex(output, r"~/sully/\.trash .*\b1234 bytes")
        self.assertRegex(output, r"~/other/\.trash .*\b567 bytes")
        self.assertTrue(all(path.exists() for path in files))

    def test_empty_covers_every_root(self):
        self.allow_directory(self.root / "inner")
        self.delete_file("a.jpg")
        self.delete_file("inner/b.jpg")
        self.run_cli("trash", "--empty")
        self.assertEqual(list(self.root.rglob("*.jpg")), [])

    def test_empty_needs_no_daemon(self):
        photo = self.delete_file("a.jpg")
        self.run_cli("stop")
        self.assertIn("5 bytes", self.run_cli("trash").stdout)
        self.run_cli("trash", "--empty")
        self.assertFalse(photo.exists())

    def test_empty_needs_no_grant(self):
        shared = self.create_shared_storage()
        self.run_cli("allow", "storage")
        photo = self.delete_file(shared / "a.jpg")
        self.run_cli("deny", "all")
        self.assertIn(f"{shared}/.trash", self.run_cli("trash").stdout)
        self.run_cli("trash", "--empty")
        self.assertFalse(photo.exists())

    def test_empty_needs_no_free_space(self):
        photo = self.delete_file("a.jpg")
        self.run_cli("stop")
        self.set_patch("import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))")
        self.run_cli("trash", "--empty")
        self.assertFalse(photo.exists())

    def test_empty_keeps_foreign_files(self):
        notes = [self.write_file(f".trash/{name}") for name in ("Note.md", "2026-01-02/Daily.md")]
        photo = self.delete_file("a.jpg")
        self.run_cli("trash", "--empty")
        self.assertEqual([path.exists() for path in (*notes, photo)], [True, True, False])

    def test_empty_follows_no_symlink(self):
        kept = self.write_file("kept/a")
        (self.root / "link").symlink_to(kept.parent)
        self.assert_call_succeeds("fs_delete", path="link")
        (self.root / ".trash/20200101-000000-abcdef").symlink_to(kept.parent)
        self.run_cli("trash", "--empty")
        self.assertTrue(kept.exists())

    def test_older_than_keeps_newer(self):
        self.age_change(self.delete_file("old.jpg").parent.name, days=8)
        self.age_change(self.delete_file("new.jpg").parent.name, days=6)
        self.run_cli("trash", "--empty", "--older-than", "7")
        self.assertEqual([path.name for path in self.root.rglob("*.jpg")], ["new.jpg"])

    def test_invalid_options_remove_nothing(self):
        photo = self.delete_file("a.jpg")
        self.run_cli("trash", "--older-than", "0", exit_code=2)
        self.run_cli("trash", "--empty", "--older-than", "-1", exit_code=1)
        self.assertTrue(photo.exists())

    def test_emptied_changes_leave_undo_list(self):
        creation_id = self.overwrite_file("created")
        self.write_file("note")
        self.overwrite_file("note")
        self.delete_file("a.jpg")
        self.run_cli("trash", "--empty")
        self.assertEqual(self.list_change_ids(), [creation_id])
        self.assertEqual(self.assert_call_succeeds("fs_undo").metadata["total"], 1)

    def test_purged_change_leaves_undo_list(self):
        self.run_cli("allow", "purge")
        kept, purged = map(self.delete_file, "ab")
        self.assert_call_succeeds("fs_delete", path=str(purged))
        self.assertEqual(self.list_change_ids(), [kept.parent.name])

    @skip_autostart
    def test_full_disk_errors_name_remedies(self):
        self.start_daemon("""
def create_directory(path, *args, create=os.mkdir):
    if "/sully/" in path:
        raise OSError(errno.ENOSPC, "No space left on device", path)
    create(path, *args)
os.mkdir = create_directory
""")
        self.write_file("a")
        remedies = "trash --empty.*remove a file there directly"
        self.assert_call_fails(remedies, "fs_delete", path="a")
        self.assert_call_fails(remedies, "fs_write", path="d/b", content="x")
        self.assertEqual(os.listdir(self.root), ["a"])


class ExpiryTest(TrashTestCase):
    def make_changes(self, count):
        for _ in range(count):
            self.assert_call_succeeds("fs_mkdir", path=secrets.token_hex(8))

    def overwrite_note(self):
        self.write_file("note", "old")
        return self.overwrite_file("note")

    def assert_note_restorable(self, change_id):
        self.assert_call_succeeds("fs_undo", change=change_id)
        self.assertEqual((self.root / "note").read_text(), "old")

    def test_recent_change_outlives_count(self):
        change_id = self.age_change(self.overwrite_note(), days=29)
        self.make_changes(510)
        self.assert_note_restorable(change_id)

    def test_old_change_kept_within_count(self):
        change_id = self.age_change(self.overwrite_note(), days=400)
        self.make_changes(499)
        self.assert_note_restorable(change_id)

    def test_old_change_expires_beyond_count(self):
        change_id = self.age_change(self.overwrite_note(), days=31)
        self.make_changes(500)
        self.assertNotIn(change_id, self.list_change_ids())
        self.assertEqual(list(self.root.glob(".trash/*/note")), [])

    def test_expiry_keeps_deleted_entries(self):
        change_id = self.age_change(self.delete_file("a.jpg").parent.name, days=31)
        self.make_changes(500)
        self.assertNotIn(change_id, self.list_change_ids())
        self.assertEqual((self.root / ".trash" / change_id / "a.jpg").read_text(), "photo")

    def test_large_backup_evicts_nothing(self):
        change_id = self.overwrite_note()
        os.truncate(self.write_file("video"), 300 * MIB)
        self.assert_call_succeeds(
            "fs_write", path="video", content="AA==", encoding="base64", mode="overwrite"
        )
        self.make_changes(1)
        self.assert_note_restorable(change_id)
        (backup,) = self.root.glob(".trash/*/video")
        self.assertEqual(backup.stat().st_size, 300 * MIB)

    @unittest.skipUnless(os.access("/proc/self/io", os.R_OK), "needs /proc/PID/io")
    def test_write_reads_no_history(self):
        def count_read_bytes():
            return int(re.search(r"rchar: (\d+)", Path(f"/proc/{self.pid}/io").read_text())[1])

        for index in range(100):
            self.write_file(f"in/{index}")
        self.assert_call_succeeds("fs_move", source="in", destination="out", pattern="*")
        (journal,) = self.data_directory.glob("changes/*")
        for index in range(2, 600):
            shutil.copy(journal, journal.with_name(f"{journal.name[:16]}{index:06x}.{index}"))
        self.restart_daemon()
        initial_count = count_read_bytes()
        self.overwrite_file("note")
        self.assertLess(count_read_bytes() - initial_count, 10 * journal.stat().st_size)


class PatternTest(GatewayTestCase):
    skipped_names = (".nomedia", ".trashed-1-b.jpg", "c.jpg.part", "d.CRDOWNLOAD")

    def write_files(self, *names):
        for name in names:
            self.write_file(name)

    def test_brackets_literal(self):
        others = ["family.jpg", "report.doc", "taxes.pdf"]
        self.write_files("[draft] a.txt", *others)
        self.assert_call_succeeds("fs_delete", path=".", pattern="[draft]*")
        self.assert_call_fails("matches", "fs_delete", path=".", pattern="[draft]*")
        self.assertEqual(self.list_names(), others)

    def test_search_brackets_literal(self):
        self.write_files("a", "[a-z]", "[!x]", "[", "]")
        for name in ("[a-z]", "[!x]", "[", "]"):
            with self.subTest(name):
                self.assertEqual(self.list_result_names("fs_find", name=name), [name])

    def test_braces_without_comma_literal(self):
        self.write_files("{a}.txt", "a.txt")
        self.assert_call_succeeds("fs_delete", path=".", pattern="{a}.txt")
        self.assert_call_fails("matches", "fs_delete", path=".", pattern="{a}.txt")
        self.assertEqual(self.list_names(), ["a.txt"])

    def test_braces_with_comma_always_expand(self):
        self.write_files("{a,b}.txt", "a.txt", "b.txt")
        self.assert_call_succeeds("fs_delete", path=".", pattern="{a,b}.txt")
        self.assertEqual(self.list_names(), ["{a,b}.txt"])

    def test_wildcard_skips_hidden_entries(self):
        patterns = ["*", "**/*", "**", "?*", "*.*", "{*.jpg,*media,*t}"]
        for tool, pattern in itertools.product(("fs_copy", "fs_move", "fs_delete"), patterns):
            with self.subTest(tool, pattern=pattern):
                source = secrets.token_hex(4)
                self.write_files(*(f"{source}/{name}" for name in ("a.jpg", *self.skipped_names)))
                paths = {"source": source, "destination": f"{source}-out"}
                paths = {"path": source} if tool == "fs_delete" else paths
                result = self.assert_call_succeeds(tool, pattern=pattern, **paths)
                self.assertEqual(result.metadata["count"], 1)
                self.assertLessEqual(set(self.skipped_names), set(os.listdir(self.root / source)))

    def test_recursion_skips_hidden_directories(self):
        self.write_files("d/a.jpg", "d/.thumbnails/b.jpg")
        self.assert_call_succeeds("fs_delete", path=".", pattern="**/*.jpg")
        self.assertEqual(self.list_names(), ["d", "d/.thumbnails", "d/.thumbnails/b.jpg"])

    def test_rename_keeps_android_trash(self):
        self.write_files("d/a.jpg", "d/.trashed-1-b.jpg", "d/.pending-1-c.jpg")
        self.assert_call_succeeds(
            "fs_move", source="d", destination="d", pattern="*.jpg", rename="photo-{n}.jpg"
        )
        expected = ["d/.pending-1-c.jpg", "d/.trashed-1-b.jpg", "d/photo-1.jpg"]
        self.assertEqual(self.list_names("d"), expected)

    def test_explicit_spelling_selects(self):
        self.write_files(*self.skipped_names)
        patterns = [".nom*", ".*.jpg", "*.part", "*.{crdownload,tmp}"]
        for pattern, name in zip(patterns, self.skipped_names, strict=True):
            with self.subTest(pattern):
                result = self.assert_call_succeeds("fs_delete", path=".", pattern=pattern)
                self.assertEqual(result.metadata["first"], [name])

    def test_result_reports_skipped_entries(self):
        self.write_files("d/a", *(f"d/.hidden-{index:02}" for index in range(30)))
        result = self.assert_call_succeeds("fs_delete", path="d", pattern="*")
        self.assertEqual(result.metadata["skipped"], 30)
        self.assertIn("d/.hidden-00", result.payload)
        self.assertNotIn("d/.hidden-29", result.payload)

    def test_empty_match_names_skipped_entry(self):
        self.write_files(".nomedia")
        self.assert_call_fails(r"\.nomedia", "fs_delete", path=".", pattern="*")

    def test_search_includes_hidden_entries(self):
        names = [".config/a.txt", ".hidden.txt", "b.txt.part"]
        self.write_files(*names)
        self.assertCountEqual(self.list_result_names("fs_find", name="*.txt*"), names)

    def test_search_omits_android_trash(self):
        self.write_files("a.jpg", ".trashed-1-b.jpg", "d/.pending-1-c.jpg")
        self.assertEqual(self.list_result_names("fs_find", name="*.jpg"), ["a.jpg"])
        self.assertEqual(self.assert_call_succeeds("fs_find", text="x").payload, "a.jpg:1:x")


def build_exif(capture_time, byte_order="<"):
    """Return a TIFF structure whose Exif directory has only DateTimeOriginal."""
    signature = b"II*\0" if byte_order == "<" else b"MM\0*"
    main_directory = struct.pack(f"{byte_order}IHHHIII", 8, 1, 0x8769, 4, 1, 26, 0)
    exif_directory = struct.pack(f"{byte_order}HHHIII", 1, 0x9003, 2, 20, 44, 0)
    return signature + main_directory + exif_directory + capture_time.encode() + b"\0"


def build_photo(capture_time, byte_order="<"):
    segment = b"Exif\0\0" + build_exif(capture_time, byte_order)
    return b"\xff\xd8\xff\xe1" + (len(segment) + 2).to_bytes(2) + segment + b"\xff\xd9"


class SelectionTestCase(GatewayTestCase):
    def write_files(self, *names):
        for name in names:
            self.write_file(name, name)

    def list_files(self, directory=""):
        return [name for name in self.list_names(directory) if (self.root / name).is_file()]

    def read_tree(self):
        """Map each path outside the trash to its content and mtime, or to None for a directory."""
        paths = [self.root / name for name in self.list_names()]
        return {
            path: (path.read_bytes(), path.stat().st_mtime_ns) if path.is_file() else None
            for path in paths
        }

    def transfer_files(self, tool, **arguments):
        return self.assert_call_succeeds(tool, **{"source": "in", "destination": "out"} | arguments)


class RecursivePatternTest(SelectionTestCase):
    def test_relative_paths_kept(self):
        self.write_files("in/a.pdf", "in/d/e/b.PDF", "in/d/c.txt")
        self.transfer_files("fs_move", pattern="**/*.pdf")
        self.assertEqual(self.list_files(), ["in/d/c.txt", "out/a.pdf", "out/d/e/b.PDF"])

    def test_directories_not_selected(self):
        self.write_files("d.pdf/a.txt", "d.pdf/b.pdf")
        self.assert_call_succeeds("fs_delete", path=".", pattern="**/*.pdf")
        self.assertEqual(self.list_files(), ["d.pdf/a.txt"])

    def test_inner_wildcard_matches_any_depth(self):
        self.write_files("d/a.pdf", "d/e/f/b.pdf", "other/c.pdf")
        self.assert_call_succeeds("fs_delete", path=".", pattern="d/**/*.pdf")
        self.assertEqual(self.list_files(), ["other/c.pdf"])

    def test_name_placeholder_flattens(self):
        self.write_files("in/a.pdf", "in/d/e/b.pdf")
        self.transfer_files("fs_copy", pattern="**/*.pdf", rename="{name}")
        self.assertEqual(self.list_names("out"), ["out/a.pdf", "out/b.pdf"])

    def test_path_placeholder_keeps_directories(self):
        self.write_files("in/d/a.pdf")
        self.transfer_files("fs_move", pattern="**/*", rename="{ext}/{path}")
        self.assertEqual(self.list_files(), ["out/pdf/d/a.pdf"])

    def test_flattening_collision_rejected(self):
        self.write_files("in/d/a.pdf", "in/e/a.pdf")
        arguments = {"source": "in", "destination": "out", "pattern": "**/*", "rename": "{name}"}
        self.assert_call_fails("collide", "fs_move", **arguments)
        self.assertEqual(self.list_files(), ["in/d/a.pdf", "in/e/a.pdf"])

    def test_nested_destination_not_selected(self):
        self.write_files("in/a.pdf", "in/all/b.pdf")
        self.transfer_files("fs_move", destination="in/all", pattern="**/*.pdf")
        self.assertEqual(self.list_files(), ["in/all/a.pdf", "in/all/b.pdf"])

    def test_directory_symlink_not_followed(self):
        self.write_files("in/a.pdf", "other/b.pdf")
        (self.root / "in/symlink").symlink_to("../other")
        self.assert_call_succeeds("fs_delete", path="in", pattern="**/*.pdf")
        self.assertEqual(self.list_files(), ["other/b.pdf"])

    def test_directory_placeholder_renames_in_place(self):
        self.write_files("in/a.jpeg", "in/d/e/b.jpeg")
        self.transfer_files("fs_move", destination="in", pattern="**/*", rename="{dir}/{stem}.jpg")
        self.assertEqual(self.list_files(), ["in/a.jpg", "in/d/e/b.jpg"])

    def test_missing_extension_not_invented(self):
        self.write_files("in/Makefile")
        self.transfer_files("fs_move", pattern="*", rename="{ext}/{stem}-old.{ext}")
        self.assertEqual(self.list_files(), ["out/none/Makefile-old"])

    def test_copy_skips_unusable_symlinks(self):
        self.write_files("in/a.txt")
        (self.root / "in/python").symlink_to(sys.executable)
        (self.root / "in/dangling").symlink_to("missing")
        self.assertEqual(self.transfer_files("fs_copy", pattern="**/*").metadata["skipped"], 2)
        self.assertEqual(self.list_names("out"), ["out/a.txt"])

    def test_directory_pattern_explained(self):
        self.write_files("d/cache/a.txt")
        self.assert_call_fails("selects only files", "fs_delete", path=".", pattern="**/cache")


class FilterTest(SelectionTestCase):
    def test_min_size_inclusive(self):
        for size in (9, 10, 11):
            self.write_file(f"d/{size}", bytes(size))
        self.assertEqual(self.list_result_names("fs_find", min_size=10), ["d/10", "d/11"])

    def test_min_size_excludes_directories(self):
        self.write_file("d/small")
        self.write_file("large", bytes(10))
        self.assert_call_succeeds("fs_delete", path=".", pattern="*", min_size=10)
        self.assertEqual(self.list_files(), ["d/small"])

    def test_filters_combine(self):
        self.write_file("d/old-large.mp4", bytes(100), "2020-01-01")
        self.write_file("d/old-small.mp4", bytes(10), "2020-01-01")
        self.write_file("d/new-large.mp4", bytes(100), "2026-01-01")
        filters = {"min_size": 100, "before": "2025-01-01"}
        self.assert_call_succeeds("fs_delete", path=".", pattern="**/*.mp4", **filters)
        self.assertEqual(self.list_files(), ["d/new-large.mp4", "d/old-small.mp4"])

    def test_filter_requires_pattern(self):
        self.write_files("d/a")
        for name, value in {"min_size": 5, "duplicates": True, "before": "2020-01-01"}.items():
            with self.subTest(name):
                self.assert_call_fails(f"{name}.*pattern", "fs_delete", path="d", **{name: value})


class DuplicateTest(SelectionTestCase):
    def delete_duplicates(self, **arguments):
        arguments = {"path": ".", "pattern": "**/*", "duplicates": True} | arguments
        return self.assert_call_succeeds("fs_delete", **arguments)

    def write_copies(self, *names):
        for name in names:
            self.write_file(name, "photo", "2024-01-01")

    def test_oldest_kept(self):
        self.write_copies("a", "b")
        self.write_file("z/longest", "photo", "2020-01-01")
        self.delete_duplicates()
        self.assertEqual(self.list_files(), ["z/longest"])

    def test_equal_mtime_keeps_shortest_name(self):
        self.write_copies("a (1).jpg", "long/directory/a.jpg")
        self.delete_duplicates()
        self.assertEqual(self.list_files(), ["long/directory/a.jpg"])

    def test_equal_name_length_keeps_first_path(self):
        self.write_copies("c", "b/a", "a/z")
        self.delete_duplicates()
        self.assertEqual(self.list_files(), ["a/z"])

    def test_each_set_keeps_one_file(self):
        for name in ("a1", "a2", "a3", "b1", "b2", "c1"):
            self.write_file(name, name[0], "2024-01-01")
        self.delete_duplicates()
        self.assertEqual(self.list_files(), ["a1", "b1", "c1"])

    def test_whole_content_compared(self):
        self.write_file("a", bytes(MIB) + b"a")
        self.write_file("b", bytes(MIB) + b"b")
        self.assertEqual(self.list_result_names("fs_find", duplicates=True), [])

    def test_empty_files_ignored(self):
        self.write_file("a", "")
        self.write_file("b", "")
        self.assertEqual(self.list_result_names("fs_find", duplicates=True), [])

    def test_symlink_is_not_copy(self):
        self.write_copies("photo")
        (self.root / "a").symlink_to("photo")
        self.assertEqual(self.list_result_names("fs_find", duplicates=True), [])

    def test_unmatched_file_is_not_original(self):
        self.write_copies("a.bak", "b.jpg", "c.jpg")
        self.delete_duplicates(pattern="*.jpg")
        self.assertEqual(self.list_files(), ["a.bak", "b.jpg"])

    def test_unique_size_not_read(self):
        for index in range(2):
            os.truncate(self.write_file(str(index)), 100_000 * MIB + index)
        result = self.assert_call_succeeds("fs_find", duplicates=True)
        self.assertIn("duplicates=true", result.metadata["hint"])

    def test_listing_names_original(self):
        self.write_copies("a", "d/b")
        self.assertEqual(
            self.list_result_names("fs_find", duplicates=True), ["d/b\tduplicate of a"]
        )

    def test_preview_names_original(self):
        self.write_copies("a", "d/b")
        self.assertEndsWith(self.delete_duplicates(dry_run=True).payload, " d/b\tduplicate of a")

    def test_move_leaves_original(self):
        self.write_copies("in/a", "in/b")
        self.transfer_files("fs_move", pattern="*", duplicates=True)
        self.assertEqual(self.list_files(), ["in/a", "out/b"])


class DryRunTest(SelectionTestCase):
    calls = (
        ("fs_copy", {"source": "in", "destination": "out/new"}),
        ("fs_move", {"source": "in", "destination": "out/new"}),
        ("fs_delete", {"path": "in"}),
    )

    def preview_calls(self):
        """Preview each tool on a directory, with and without a pattern."""
        return [
            self.assert_call_succeeds(tool, dry_run=True, **paths, **selection)
            for tool, paths in self.calls
            for selection in ({}, {"pattern": "**/*"})
        ]

    def test_files_unchanged(self):
        self.write_files("in/a", "in/d/b")
        tree = self.read_tree()
        self.preview_calls()
        self.assertEqual(self.read_tree(), tree)
        self.assertEqual(os.listdir(self.root), ["in"])

    def test_no_change_recorded(self):
        self.write_files("in/a")
        self.preview_calls()
        self.assertEqual(self.assert_call_succeeds("fs_undo").metadata["total"], 0)

    def test_totals_reported(self):
        self.write_file("in/a", bytes(3))
        self.write_file("in/d/b", bytes(4))
        totals = [(r.metadata["count"], r.metadata["bytes"]) for r in self.preview_calls()]
        self.assertEqual(totals, [(1, 7), (2, 7)] * 3)

    def test_targets_listed(self):
        self.write_files("in/a", "in/b", "out/b")
        result = self.transfer_files("fs_move", pattern="*", overwrite=True, dry_run=True)
        self.assertRegex(result.payload, r" in/a\tto out/a\n.* in/b\treplaces out/b$")

    def test_long_preview_truncated(self):
        self.write_files(*(f"in/{index:0100}" for index in range(300)))
        result = self.assert_call_succeeds("fs_delete", path="in", pattern="*", dry_run=True)
        self.assertEqual(result.metadata["count"], 300)
        self.assertEqual(result.metadata["shown"], len(result.payload.splitlines()))
        self.assertLess(len(result.text), 20_000)

    def test_errors_match_real_call(self):
        self.write_files("in/a", "in/d/a", "out/a", "file", ".trash/old")
        cases = [
            ("fs_delete", {"path": "."}),
            ("fs_delete", {"path": "missing"}),
            ("fs_delete", {"path": ".trash/old"}),
            ("fs_delete", {"path": "in", "pattern": "*.pdf"}),
        ]
        transfers = [
            {"destination": "out", "pattern": "**/*"},
            {"destination": "new", "pattern": "**/*", "rename": "{name}"},
            {"destination": "new", "pattern": "**/*", "rename": "../{path}"},
            {"destination": "in/d/new"},
            {"destination": "~/outside"},
            {"destination": "file/new"},
            {"destination": "file", "pattern": "**/*"},
            {"destination": "x" * 300},
        ]
        for tool, arguments in itertools.product(("fs_copy", "fs_move"), transfers):
            cases.append((tool, {"source": "in"} | arguments))
        for tool, arguments in cases:
            with self.subTest(tool, **arguments):
                preview = self.assert_call_fails("", tool, dry_run=True, **arguments)
                self.assertEqual(preview.text, self.call_tool(tool, **arguments).text)

    def test_purge_preview_removes_nothing(self):
        self.run_cli("allow", "purge")
        path = self.write_file(".trash/old")
        result = self.assert_call_succeeds("fs_delete", path=".trash/old", dry_run=True)
        self.assertTrue(result.metadata["final"])
        self.assertTrue(path.exists())


class RepeatedCopyTest(SelectionTestCase):
    def copy_tree(self, **arguments):
        return self.transfer_files("fs_copy", pattern="**/*", **arguments).metadata

    def test_only_new_files_copied(self):
        self.write_files("in/a", "in/d/b")
        self.copy_tree()
        self.write_files("in/d/c")
        metadata = self.copy_tree()
        self.assertEqual((metadata["count"], metadata["unchanged"]), (1, 2))
        self.assertEqual(self.list_files("out"), ["out/a", "out/d/b", "out/d/c"])

    def test_unchanged_tree_records_no_change(self):
        self.write_files("in/a")
        self.copy_tree()
        self.assertNotIn("change", self.copy_tree(overwrite=True))

    def test_mtime_difference_ignored(self):
        self.write_file("in/a", "same", "2020-01-01")
        self.write_file("out/a", "same", "2024-01-01")
        self.assertEqual(self.copy_tree()["unchanged"], 1)

    def test_different_content_requires_overwrite(self):
        self.write_file("in/a", "new", "2020-01-01")
        self.write_file("out/a", "old", "2020-01-01")
        self.assert_call_fails("overwrite", "fs_copy", source="in", destination="out", pattern="*")

    def test_overwrite_replaces_only_modified_files(self):
        self.write_files("in/a", "in/b")
        self.copy_tree()
        self.write_file("in/b", "edit")
        self.assertEqual(self.copy_tree(overwrite=True)["first"], ["out/b"])
        self.assertEqual((self.root / "out/b").read_text(), "edit")

    def test_equal_metadata_is_not_equal_content(self):
        for name in ("in/a", "out/a"):
            os.utime(self.write_file(name, name[0]), ns=(0, 1_700_000_000_123_456_789))
            time.sleep(0.02)  # gives the target a later ctime
        self.copy_tree(overwrite=True)
        self.assertEqual((self.root / "out/a").read_text(), "i")

    def test_preview_counts_unchanged_files(self):
        self.write_files("in/a")
        self.copy_tree()
        self.assertEqual(self.copy_tree(dry_run=True)["unchanged"], 1)

    def test_move_rejects_equal_target(self):
        self.write_file("in/a")
        self.write_file("out/a")
        self.assert_call_fails("exists", "fs_move", source="in", destination="out", pattern="*")


class PhotoRenameTest(SelectionTestCase):
    def sort_by_date(self, files):
        for name, content in files.items():
            self.write_file(f"in/{name}", content, "2026-01-02")
        self.transfer_files("fs_move", pattern="*", rename="{year}-{month}-{day}/{name}")
        return {Path(name).parent.name for name in self.list_files()}

    def test_exif_date_used(self):
        capture_time = "2019:07:04 23:30:00"
        files = {
            "little-endian.jpg": build_photo(capture_time),
            "big-endian.JPEG": build_photo(capture_time, ">"),
            "raw.dng": build_exif(capture_time),
            "a.heic": b"\0\0\0\x18ftypheic" + bytes(4000) + b"Exif\0\0" + build_exif(capture_time),
        }
        self.assertEqual(self.sort_by_date(files), {"2019-07-04"})

    def test_invalid_exif_falls_back_to_mtime(self):
        photo = build_photo("2019:07:04 23:30:00")
        files = {f"truncated-{size}.jpg": photo[:size] for size in range(0, 60, 7)}
        files["zero.jpg"] = build_photo("0000:00:00 00:00:00")
        files["blank.jpg"] = build_photo("    :  :     :  :  ")
        self.assertEqual(self.sort_by_date(files), {"2026-01-02"})

    def test_embedded_photo_ignored(self):
        files = {"a.pdf": b"%PDF-1.4\n" + build_photo("2019:07:04 23:30:00")}
        self.assertEqual(self.sort_by_date(files), {"2026-01-02"})

    def test_equal_stems_share_number(self):
        for day, name in enumerate(["IMG_9.jpg", "IMG_1.jpg", "IMG_9.dng"], 1):
            self.write_file(f"in/{name}", name, f"2024-01-0{day}")
        self.transfer_files("fs_move", pattern="*", rename="{n}.{ext}")
        names = {name: (self.root / name).read_text() for name in self.list_files()}
        expected = {"out/1.jpg": "IMG_9.jpg", "out/1.dng": "IMG_9.dng", "out/2.jpg": "IMG_1.jpg"}
        self.assertEqual(names, expected)

    def test_number_not_shared_across_directories(self):
        self.write_files("in/d/a.jpg", "in/e/a.jpg")
        self.transfer_files("fs_move", pattern="**/*", rename="{n}.{ext}")
        self.assertEqual(self.list_files(), ["out/1.jpg", "out/2.jpg"])

    def test_numbers_follow_capture_time(self):
        self.write_file("in/a.jpg", build_photo("2020:01:01 10:00:00"), "2026-01-01")
        self.write_file("in/b.jpg", build_photo("2019:01:01 10:00:00"), "2026-01-02")
        self.transfer_files("fs_move", pattern="*", rename="{n}-{name}")
        self.assertEqual(self.list_files(), ["out/1-b.jpg", "out/2-a.jpg"])


class EmptySelectionTest(SelectionTestCase):
    def setUp(self):
        super().setUp()
        self.write_file("in/a.jpg", "12345", "2024-01-01")
        self.write_file("in/d/b.pdf", "1", "2020-01-01")

    def get_messages(self, pattern, **filters):
        """Return the hint of fs_find and the error of fs_delete."""
        search = self.assert_call_succeeds("fs_find", path="in", name=pattern, **filters)
        deletion = self.assert_call_fails("", "fs_delete", path="in", pattern=pattern, **filters)
        return search.metadata["hint"], deletion.text

    def test_filter_named(self):
        filters = {"after": "2025-01-01", "before": "2019-01-01", "min_size": 6, "duplicates": True}
        for name, value in filters.items():
            for message in self.get_messages("*.jpg", **{name: value}):
                with self.subTest(message):
                    self.assertIn(f"{name}={json.dumps(value)}", message)
                    self.assertNotIn("subdirectories", message)

    def test_directory_named(self):
        for message in self.get_messages("*.png") + self.get_messages("*.jpg", min_size=6):
            self.assertIn("~/sully/in", message)

    def test_last_effective_filter_named(self):
        for message in self.get_messages("**/*.*", after="2022-01-01", min_size=6):
            self.assertIn("min_size=6", message)

    def test_unreached_duplicates_filter_not_named(self):
        for message in self.get_messages("**/*.*", min_size=6, duplicates=True):
            self.assertIn("min_size=6", message)

    def test_missing_text_not_attributed_to_filter(self):
        result = self.assert_call_succeeds("fs_find", text="needle", min_size=5)
        self.assertIn("contains that text", result.metadata["hint"])

    def test_flat_pattern_suggests_recursion(self):
        self.assert_call_fails(r"\*\*/", "fs_delete", path="in", pattern="*.pdf")


class BulkUndoTest(SelectionTestCase):
    def setUp(self):
        super().setUp()
        photo = build_photo("2019:07:04 12:00:00")
        self.write_files("in/a.pdf", "in/d/e/b.pdf", "out/a.pdf")
        self.write_file("in/d/a.jpg", photo)
        self.write_file("in/d/e/copy.jpg", photo)
        for name in ("in/a.mp4", "in/d/b.mp4"):
            self.write_file(name, name * 100, "2020-01-01")

    def assert_undone_by_one_call(self, tool, **arguments):
        tree = self.read_tree()
        change = self.assert_call_succeeds(tool, **arguments).metadata["change"]
        self.assertNotEqual(self.read_tree(), tree)
        self.assert_call_succeeds("fs_undo", change=change)
        self.assertEqual(self.read_tree(), tree)

    def test_flattening_undone(self):
        self.assert_undone_by_one_call(
            "fs_move", source="in", destination="pdf", pattern="**/*.pdf", rename="{name}"
        )

    def test_filtered_delete_undone(self):
        self.assert_undone_by_one_call(
            "fs_delete", path="in", pattern="**/*.mp4", min_size=100, before="2025-01-01"
        )

    def test_duplicate_delete_undone(self):
        self.assert_undone_by_one_call("fs_delete", path="in", pattern="**/*", duplicates=True)

    def test_repeated_copy_undone(self):
        self.transfer_files("fs_copy", pattern="**/*.jpg")
        self.assert_undone_by_one_call(
            "fs_copy", source="in", destination="out", pattern="**/*", overwrite=True
        )

    def test_date_sort_undone(self):
        self.assert_undone_by_one_call(
            "fs_move", source="in", destination="in", pattern="**/*.jpg", rename="{year}/{name}"
        )


class StorageListingTest(GatewayTestCase):
    def test_storage_roots_listed(self):
        self.create_shared_storage()
        self.run_cli("allow", "storage")
        self.assertEqual(self.list_result_names("fs_list", path="~/storage"), ["shared"])

    def test_listing_requires_grant(self):
        self.create_shared_storage()
        self.assert_call_fails("storage", "fs_list", path="~/storage")


class MediaScanTest(GatewayTestCase):
    grants = ("storage",)

    def setUp(self):
        super().setUp()
        self.shared = self.create_shared_storage()
        self.install_fake_commands("termux-media-scan")
        for name in ("DCIM/a.jpg", "DCIM/b.mp4", "notes.txt", "last.jpg"):
            self.write_file(self.shared / name)

    def wait_for_scans(self, count):
        """Return the storage-relative paths of each scan."""
        wait_until(lambda: len(self.read_termux_calls("media-scan")) >= count)
        return [
            [os.path.relpath(path, self.shared) for path in call["args"] if path != "-r"]
            for call in self.read_termux_calls("media-scan")
        ]

    def move_media(self):
        paths = {"source": "~/storage/shared/DCIM", "destination": "~/storage/shared/Album"}
        return self.assert_call_succeeds("fs_move", pattern="*", **paths)

    def assert_no_earlier_scan(self):
        self.assert_call_succeeds("fs_delete", path="~/storage/shared/last.jpg")
        self.assertEqual(self.wait_for_scans(1), [["last.jpg"]])

    def test_move_scanned_once(self):
        self.move_media()
        expected = ["Album/a.jpg", "Album/b.mp4", "DCIM/a.jpg", "DCIM/b.mp4"]
        self.assertEqual(self.wait_for_scans(1), [expected])

    def test_undo_scanned_once(self):
        self.move_media()
        self.wait_for_scans(1)
        self.assert_call_succeeds("fs_undo", change="last")
        [_, paths] = self.wait_for_scans(2)
        self.assertLessEqual({"Album/a.jpg", "DCIM/a.jpg"}, set(paths))

    def test_deleted_directory_scanned(self):
        self.assert_call_succeeds("fs_delete", path="~/storage/shared/DCIM")
        self.assertEqual(self.wait_for_scans(1), [["DCIM"]])

    def test_copied_directory_scanned(self):
        self.write_file("d/a.jpg")
        self.assert_call_succeeds("fs_copy", source="d", destination="~/storage/shared/d")
        self.assertEqual(self.wait_for_scans(1), [["d"]])

    def test_comma_in_name_scans_parent(self):
        path = self.write_file(self.shared / "DCIM/a,b.jpg")
        self.assert_call_succeeds("fs_delete", path=str(path))
        self.assertEqual(self.wait_for_scans(1), [["DCIM"]])

    def test_text_file_not_scanned(self):
        self.assert_call_succeeds("fs_delete", path="~/storage/shared/notes.txt")
        self.assert_no_earlier_scan()

    def test_private_storage_not_scanned(self):
        self.write_file("a.jpg")
        self.assert_call_succeeds("fs_delete", path="a.jpg")
        self.assert_no_earlier_scan()

    def test_preview_not_scanned(self):
        self.assert_call_succeeds("fs_delete", path="~/storage/shared/DCIM", dry_run=True)
        self.assert_no_earlier_scan()

    def test_scan_does_not_block_call(self):
        self.stub_termux_command("media-scan", delay=30)
        self.move_media()
        self.wait_for_scans(1)
        self.assertNotEqual(self.list_child_pids(), [])

    def test_missing_scanner_ignored(self):
        (self.bin_directory / "termux-media-scan").unlink()
        self.assertEqual(self.move_media().metadata["count"], 2)


class CaseFoldingTest(GatewayTestCase):
    """In the root, lookups ignore case. As on shared storage, O_PATH keeps the given spelling."""

    patch = """
def ignore_case(function):
    def call_with_stored_name(path, *args, **kwargs):
        directory, name = os.path.split(str(path))
        if directory.endswith("/sully") and not (args and args[0] & os.O_PATH):
            stored_names = {other.lower(): other for other in os.listdir(directory)}
            path = f"{directory}/{stored_names.get(name.lower(), name)}"
        return function(path, *args, **kwargs)
    return call_with_stored_name
os.lstat = ignore_case(os.lstat)
os.open = ignore_case(os.open)
"""

    def test_numbered_rename_loses_nothing(self):
        for index in range(4):
            self.write_file(f"IMG_{index}.JPG", str(index), modified=f"2026-01-0{index + 1}")
        arguments = {"pattern": "*.jpg", "rename": "IMG_{n}.{ext}", "overwrite": True}
        for tool in ("fs_move", "fs_copy"):
            with self.subTest(tool):
                self.assert_call_fails("collide", tool, source=".", destination=".", **arguments)
                contents = [(self.root / name).read_text() for name in self.list_names()]
                self.assertEqual(contents, list("0123"))

    def test_equivalent_targets_collide(self):
        pairs = [("a.txt", "A.TXT"), ("é", "e\u0301"), ("ab", "a\u200bb"), ("Ä", "ä")]
        for index, (first, second) in enumerate(pairs):
            with self.subTest(first):
                self.write_file(f"in{index}/x/{first}")
                self.write_file(f"in{index}/y/{second}")
                arguments = {"pattern": "**/*", "rename": "{name}", "overwrite": True}
                self.assert_call_fails(
                    "collide", "fs_move", source=f"in{index}", destination="out", **arguments
                )

    def test_edit_keeps_stored_spelling(self):
        path = self.write_file("Notes.TXT", "old")
        self.assert_call_succeeds("fs_edit", path="notes.txt", old="old", new="new")
        self.assertEqual((self.list_names(), path.read_text()), (["Notes.TXT"], "new"))

    def test_overwrite_keeps_stored_spelling(self):
        path = self.write_file("Notes.TXT", "old")
        self.assert_call_succeeds("fs_write", path="notes.txt", content="new", mode="overwrite")
        self.assertEqual((self.list_names(), path.read_text()), (["Notes.TXT"], "new"))

    def test_undo_restores_stored_spelling(self):
        self.write_file("Notes.TXT")
        self.assert_call_succeeds("fs_delete", path="notes.txt")
        self.assert_call_succeeds("fs_undo", change="last")
        self.assertEqual(self.list_names(), ["Notes.TXT"])

    def test_git_spellings_protected(self):
        self.write_file("a")
        for name in (".g\u200bit", ".GIT", "\ufeff.git", ".gi\xadt", ".Git."):
            with self.subTest(name):
                self.assert_call_fails("protected", "fs_write", path=f"{name}/config", content="x")
                self.assert_call_fails("protected", "fs_move", source="a", destination=name)


class ExactUndoTest(TrashTestCase):
    grants = ("storage",)
    patch = TWO_FILE_SYSTEMS_PATCH

    def write_tree(self):
        """Create the directory `d`, and return the result of `read_tree_metadata`."""
        self.write_file("d/script", modified="2020-01-02").chmod(0o755)
        self.write_file("d/private", modified="2021-03-04").chmod(0o600)
        (self.root / "d").chmod(0o750)
        os.utime(self.root / "d", (0, 1_600_000_000))
        return self.read_tree_metadata(self.root / "d")

    def read_tree_metadata(self, directory):
        paths = [directory, *sorted(directory.iterdir())]
        return [(path.name, oct(path.stat().st_mode), path.stat().st_mtime) for path in paths]

    def test_cross_device_move_keeps_metadata(self):
        shared = self.create_shared_storage()
        expected = self.write_tree()
        self.assert_call_succeeds("fs_move", source="d", destination=f"{shared}/d")
        self.assertEqual(self.read_tree_metadata(shared / "d"), expected)

    def test_undo_restores_lost_metadata(self):
        shared = self.create_shared_storage()
        expected = self.write_tree()
        self.assert_call_succeeds("fs_move", source="d", destination=f"{shared}/d")
        for path in (shared / "d", *shared.glob("d/*")):  # Shared storage has fixed modes.
            path.chmod(0o770 if path.is_dir() else 0o660)
            os.utime(path)
        self.assert_call_succeeds("fs_undo", change="last")
        self.assertEqual(self.read_tree_metadata(self.root / "d"), expected)

    def test_undo_of_overwriting_move_restores_metadata(self):
        target = self.write_file(self.create_shared_storage() / "script", "replaced")
        expected = self.write_tree()[1:]
        self.assert_call_succeeds(
            "fs_move", source="d/script", destination=str(target), overwrite=True
        )
        target.chmod(0o660)
        self.assert_call_succeeds("fs_undo", change="last")
        self.assertEqual(self.read_tree_metadata(self.root / "d")[1:], expected)
        self.assertEqual(target.read_text(), "replaced")

    def test_undo_of_write_restores_metadata(self):
        expected = self.write_tree()[1:]
        for mode in ("overwrite", "append"):
            with self.subTest(mode):
                self.assert_call_succeeds("fs_write", path="d/script", content="y", mode=mode)
                self.assert_call_succeeds("fs_undo", change="last")
                self.assertEqual(self.read_tree_metadata(self.root / "d")[1:], expected)

    def test_repeated_last_steps_back(self):
        note = self.write_file("note", "0")
        for undo_last in (
            functools.partial(self.run_cli, "undo", "last"),
            functools.partial(self.assert_call_succeeds, "fs_undo", change="last"),
        ):
            with self.subTest(undo_last.args):
                self.overwrite_file("note", "1")
                self.overwrite_file("note", "2")
                undo_last()
                undo_last()
                self.assertEqual(note.read_text(), "0")

    def test_last_never_redoes(self):
        self.overwrite_file("note")
        self.assert_call_succeeds("fs_undo", change="last")
        self.assert_call_fails("no change", "fs_undo", change="last")
        self.assertEqual(self.list_names(), [])

    def test_last_ignores_other_clients(self):
        with self.use_token(self.pair_client("notes", "files")):
            self.overwrite_file("own")
        self.overwrite_file("foreign")
        with self.use_token(self.pair_client("notes", "files")):
            self.assert_call_succeeds("fs_undo", change="last")
        self.assertEqual(self.list_names(), ["foreign"])

    def test_order_ignores_clock(self):
        first_id = self.age_change(self.overwrite_file("first"), days=-1)
        second_id = self.overwrite_file("second")
        self.restart_daemon()
        self.assertEqual(self.list_change_ids(), [second_id, first_id])
        self.assert_call_succeeds("fs_undo", change="last")
        self.assertEqual(self.list_names(), ["first"])

    def test_short_id_accepted(self):
        change_id = self.overwrite_file("first")
        self.overwrite_file("second")
        self.assert_call_succeeds("fs_undo", change=change_id[-6:])
        self.assertEqual(self.list_names(), ["second"])

    def test_undo_of_overwriting_move_copies_nothing(self):
        names = ["from/a", "from/b", "to/a", "to/b"]
        for name in names:
            self.write_file(name, name * MIB)
        self.assert_call_succeeds(
            "fs_move", source="from", destination="to", pattern="*", overwrite=True
        )
        resource.prlimit(self.pid, resource.RLIMIT_FSIZE, (2 * MIB, 2 * MIB))
        self.assert_call_succeeds("fs_undo", change="last")
        self.assertEqual([x for x in names if (self.root / x).read_text() != x * MIB], [])

    def test_empty_partial_undo_keeps_change(self):
        self.assert_call_succeeds("fs_write", path="a.txt", content="1")
        self.write_file("a.txt", "2")
        self.assert_call_fails("Nothing was undone", "fs_undo", change="last", partial=True)
        self.assertEqual(len(self.list_change_ids()), 1)


class BinaryFormatTest(GatewayTestCase):
    pdf = b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n"

    def test_new_document_rejects_text(self):
        for name in ("letter.docx", "a.PDF", "a.xlsx", "a.pptx", "a.doc", "a.odt", "d/a.zip"):
            for encoding in ("", "utf-8", "cp1252"):
                with self.subTest(name, encoding=encoding):
                    self.assert_call_fails(
                        "base64", "fs_write", path=name, content="text", encoding=encoding
                    )
        self.assertEqual(self.list_names(), [])

    def test_existing_document_rejects_text(self):
        files = {"a.pdf": self.pdf, "download": self.pdf, "archive": b"PK\3\4\x14\0text"}
        for name, mode, encoding in itertools.product(files, ("overwrite", "append"), ("", "l1")):
            with self.subTest(name, mode=mode, encoding=encoding):
                path = self.write_file(name, files[name])
                result = self.assert_call_fails(
                    "base64", "fs_write", path=name, content="text", mode=mode, encoding=encoding
                )
                self.assertNotIn("cp1252", result.text)
                self.assertEqual(path.read_bytes(), files[name])

    def test_edit_rejects_document(self):
        path = self.write_file("a.pdf", self.pdf)
        self.assert_call_fails("binary", "fs_edit", path="a.pdf", old="1.4", new="", encoding="l1")
        self.assertEqual(path.read_bytes(), self.pdf)

    def test_symlink_to_document_rejects_text(self):
        (self.root / "link.txt").symlink_to("letter.docx")
        self.assert_call_fails("base64", "fs_write", path="link.txt", content="text")

    def test_document_accepts_base64(self):
        content = base64.b64encode(self.pdf).decode()
        for mode in ("create", "overwrite"):
            self.assert_call_succeeds(
                "fs_write", path="a.pdf", content=content, encoding="base64", mode=mode
            )
        self.assertEqual((self.root / "a.pdf").read_bytes(), self.pdf)

    def test_similar_name_accepts_text(self):
        for name in ("a.pdf.txt", "pdf", "a.zip/notes.md", "a.csv"):
            with self.subTest(name):
                self.assert_call_succeeds("fs_write", path=name, content="text")

    def test_append_rejects_encoding_against_bom(self):
        path = self.write_file("a.txt", b"\xef\xbb\xbfa")
        arguments = {"path": "a.txt", "content": "é", "mode": "append", "encoding": "cp1252"}
        self.assert_call_fails("BOM says utf-8", "fs_write", **arguments)
        self.assertEqual(path.read_bytes(), b"\xef\xbb\xbfa")


class PathErrorTest(GatewayTestCase):
    def test_uri_rejected(self):
        self.write_file("a")
        uris = [f"file://{self.root}/b.txt", f"FILE:{self.root}/b.txt", "content://media/1"]
        for uri in uris:
            calls = [
                ("fs_write", {"path": uri, "content": "x"}),
                *((tool, {"path": uri}) for tool in ("fs_mkdir", "fs_read", "fs_delete")),
                ("fs_copy", {"source": "a", "destination": uri}),
                ("fs_move", {"source": ".", "destination": uri, "pattern": "*"}),
            ]
            for tool, arguments in calls:
                with self.subTest(tool, uri=uri):
                    self.assert_call_fails("URI", tool, **arguments)
        self.assertEqual(self.list_names(), ["a"])

    def test_colon_in_name_accepted(self):
        self.assert_call_succeeds("fs_write", path="todo: monday.txt", content="x")
        self.assertEqual(self.list_names(), ["todo: monday.txt"])

    def assert_destination_blamed(self, destination, expected_name):
        self.write_file("original")
        for tool in ("fs_copy", "fs_move"):
            with self.subTest(tool):
                result = self.assert_call_fails(
                    expected_name, tool, source="original", destination=destination
                )
                self.assertNotIn("original", result.text)

    def test_error_names_file_used_as_directory(self):
        self.write_file("plain")
        self.assert_destination_blamed("plain/b", "plain")

    def test_error_names_overlong_destination(self):
        self.assert_destination_blamed("n" * 256, "n" * 100)

    def test_error_names_outside_destination(self):
        self.assert_destination_blamed("~/outside", "~/outside")

    def test_error_names_missing_source(self):
        for tool in ("fs_copy", "fs_move"):
            with self.subTest(tool):
                result = self.assert_call_fails("absent", tool, source="absent", destination="goal")
                self.assertNotIn("goal", result.text)

    def test_listing_file_names_path(self):
        self.write_file("a.txt")
        self.assert_call_fails(r"Not a directory: .*a\.txt", "fs_list", path="a.txt")


class DeadlineTest(GatewayTestCase):
    autostart = False

    def start_on_slow_storage(self, function="replace", delay=0.05, file_count=30):
        """Create `in/file-N`, and start with a 1 s timeout and a delay in `os.FUNCTION`."""
        self.start_daemon(f"""
def call_slowly(*args, function=os.{function}, **kwargs):
    if "/file-" in str(args):
        time.sleep({delay})
    return function(*args, **kwargs)
os.{function} = call_slowly
sully_mcp.CALL_TIMEOUT = 1
""")
        self.names = [f"file-{index:03}" for index in range(file_count)]
        for name in self.names:
            self.write_file(f"in/{name}", name)

    def repeat_until_complete(self, tool, /, **arguments):
        """Return the metadata of each call. The first must stop early, and the last must not."""
        results = [self.assert_call_succeeds(tool, **arguments).metadata]
        self.assertIn("remaining", results[0])
        while "remaining" in results[-1]:
            self.assertLess(len(results), 20, results[-1])
            results.append(self.assert_call_succeeds(tool, **arguments).metadata)
        return results

    def list_directory(self, name):
        return sorted(os.listdir(self.root / name))

    def test_stopped_move_reports_progress(self):
        self.start_on_slow_storage()
        result = self.assert_call_succeeds("fs_move", source="in", destination="out", pattern="*")
        self.assertEqual(result.metadata["count"], len(self.list_directory("out")))
        self.assertEqual(result.metadata["remaining"], len(self.list_directory("in")))

    def test_stopped_move_undoable(self):
        self.start_on_slow_storage()
        result = self.assert_call_succeeds("fs_move", source="in", destination="out", pattern="*")
        self.assertIn("remaining", result.metadata)
        self.run_cli("undo", result.metadata["change"])
        self.assertEqual(self.list_directory("in"), self.names)

    def test_repeated_move_completes(self):
        self.start_on_slow_storage()
        self.repeat_until_complete("fs_move", source="in", destination="out", pattern="*")
        self.assertEqual(self.list_directory("out"), self.names)

    def test_repeated_sort_completes(self):
        self.start_on_slow_storage()
        self.repeat_until_complete(
            "fs_move", source="in", destination="in", pattern="*", rename="sorted/{name}"
        )
        self.assertEqual(self.list_directory("in/sorted"), self.names)

    def test_repeated_copy_completes(self):
        self.start_on_slow_storage()
        self.repeat_until_complete("fs_copy", source="in", destination="out", pattern="*")
        self.assertEqual(self.list_directory("out"), self.names)

    def test_repeated_copy_completes_with_slow_stat(self):
        self.start_on_slow_storage("lstat", delay=0.01, file_count=50)
        self.repeat_until_complete("fs_copy", source="in", destination="out", pattern="*")
        self.assertEqual(self.list_directory("out"), self.names)

    def test_repeated_delete_completes(self):
        self.start_on_slow_storage()
        results = self.repeat_until_complete("fs_delete", path="in", pattern="*")
        self.assertEqual(sum(result["count"] for result in results), len(self.names))
        self.assertEqual(self.list_directory("in"), [])

    def test_filter_reaches_last_entry(self):
        self.start_on_slow_storage("lstat", delay=0.01, file_count=50)
        old_file = self.write_file("in/old", modified="2020-01-01")
        for _ in range(5):
            result = self.call_tool("fs_delete", path="in", pattern="*", before="2021-01-01")
            if "remaining" not in result.metadata:
                break
        self.assertFalse(old_file.exists(), result.text)

    def test_repeated_undo_completes(self):
        self.start_on_slow_storage()
        arguments = {"source": "in", "destination": "out", "pattern": "*", "rename": "{n}"}
        change_id = self.assert_call_succeeds("fs_move", **arguments).metadata["change"]
        self.repeat_until_complete("fs_undo", change=change_id)
        self.assertEqual(self.list_names(), ["in", *(f"in/{name}" for name in self.names)])

    def test_numbered_rename_never_stops(self):
        self.start_on_slow_storage()
        result = self.assert_call_succeeds(
            "fs_move", source="in", destination="out", pattern="*", rename="{n}"
        )
        self.assertNotIn("remaining", result.metadata)
        self.assertEqual(self.list_directory("out"), [f"{n:02}" for n in range(1, 31)])

    def test_directory_copy_ends_in_time(self):
        self.start_on_slow_storage("open", file_count=60)
        start_time = time.monotonic()
        self.call_tool("fs_copy", source="in", destination="out")
        self.assertLess(time.monotonic() - start_time, 2.9)


class WriteLockTest(GatewayTestCase):
    patch = """
def fsync_unless_paused(fd, fsync=os.fsync):
    while os.path.exists(os.path.expanduser("~/pause")):
        time.sleep(0.01)
    fsync(fd)
def replace_slowly(source, target, rename=os.replace):
    rename(source, target)
    time.sleep(0.005)
os.fsync = fsync_unless_paused
os.replace = replace_slowly
sully_mcp.SLOT_TIMEOUT = 2
"""

    @contextlib.contextmanager
    def hold_write_lock(self):
        (self.home / "pause").touch()
        write = self.run_in_background(self.call_tool, "fs_write", path="first", content="x")
        try:
            wait_until(lambda: list(self.root.glob(".sully-*")))
            yield
        finally:
            (self.home / "pause").unlink()
        self.assertFalse(write.result().is_error)

    def test_second_writer_gets_busy(self):
        with self.hold_write_lock():
            self.assert_call_fails("busy", "fs_mkdir", path="second")
        self.assertEqual(self.list_names(), ["first"])

    def test_reads_continue_during_write(self):
        self.write_file("a", "text")
        with self.hold_write_lock():
            self.assertEqual(self.assert_call_succeeds("fs_read", path="a").payload, "text")
            self.assertEqual(self.list_result_names("fs_list"), ["a"])

    def test_queued_writers_block_no_read(self):
        self.write_file("a")
        with self.hold_write_lock():
            writes = [self.run_in_background(self.call_tool, "fs_mkdir", path=x) for x in "bcde"]
            time.sleep(0.3)  # Nothing shows that the writes are queued.
            self.assert_call_succeeds("fs_read", path="a")
            finished_count = sum(write.done() for write in writes)
        concurrent.futures.wait(writes)
        self.assertEqual(finished_count, 0)

    def collect_during_overwrites(self, read):
        """Return the distinct values of `read` while the file `a` is overwritten."""

        def overwrite_repeatedly():
            for _ in range(60):
                self.assert_call_succeeds("fs_write", path="a", content="x", mode="overwrite")

        self.write_file("a")
        writer = self.run_in_background(overwrite_repeatedly)
        values = set()
        while not writer.done():
            values.add(read())
        writer.result()
        return values

    def test_read_never_misses_overwritten_file(self):
        values = self.collect_during_overwrites(lambda: self.call_tool("fs_read", path="a").payload)
        self.assertEqual(values, {"x"})

    def test_metadata_never_misses_overwritten_file(self):
        values = self.collect_during_overwrites(
            lambda: self.call_tool("fs_metadata", path="a").metadata.get("size")
        )
        self.assertEqual(values, {1})

    def test_search_never_misses_overwritten_file(self):
        values = self.collect_during_overwrites(lambda: self.call_tool("fs_find", text="x").payload)
        self.assertEqual(values, {"a:1:x"})


class ContainmentTest(GatewayTestCase):
    def setUp(self):
        super().setUp()
        (self.temp_directory / "outside").mkdir()
        self.secret = self.temp_directory / "outside/secret"
        self.secret.write_text("classified")

    def assert_unreachable(self, path, error_pattern="outside|protected|loop"):
        self.write_file("decoy")
        for tool in ("fs_read", "fs_list", "fs_metadata", "fs_find", "fs_mkdir"):
            self.assert_call_fails(error_pattern, tool, path=path)
        self.assert_call_fails(error_pattern, "fs_write", path=path, content="x", mode="overwrite")
        self.assert_call_fails(error_pattern, "fs_edit", path=path, old="c", new="x", all=True)
        self.assert_call_fails(error_pattern, "fs_copy", source=path, destination="loot")
        for tool in ("fs_copy", "fs_move"):
            self.assert_call_fails(
                error_pattern, tool, source="~/sully/decoy", destination=f"{path}/x", overwrite=True
            )

    def test_paths_cannot_escape_roots(self):
        (self.root / "door").symlink_to(self.secret.parent)
        (self.root / "file").symlink_to(self.secret)
        (self.root / "dangling").symlink_to(self.secret.with_name("new"))
        (self.root / "loop").symlink_to("loop")
        (self.home / "sully-not").mkdir()
        paths = [str(self.secret), "../../outside/secret", "door/secret", "file", "dangling", "~"]
        for path in [*paths, "loop/../door/secret", "../sully-not", "/proc/self/environ"]:
            with self.subTest(path):
                self.assert_unreachable(path)
        self.assertEqual(self.assert_call_succeeds("fs_find", text="classified").payload, "")
        self.assert_call_succeeds("fs_delete", path="door")
        self.assertEqual(list(self.secret.parent.iterdir()), [self.secret])
        self.assertEqual(self.secret.read_text(), "classified")

    def test_nul_in_path_rejected(self):
        self.assert_call_fails("NUL", "fs_read", path="a\0")

    def test_copy_skips_escaping_symlinks(self):
        self.write_file("d/a")
        (self.root / "d/in").symlink_to("a")
        (self.root / "d/out").symlink_to(self.secret)
        self.assertEqual(
            self.assert_call_succeeds("fs_copy", source="d", destination="e").payload,
            "skipped d/out",
        )
        self.assertEqual(self.list_names("e"), ["e/a", "e/in"])
        self.assertEqual(os.readlink(self.root / "e/in"), "a")

    def test_root_may_be_symlink(self):
        (self.home / "link").symlink_to(self.secret.parent)
        self.run_cli("allow", "~/link", "~")
        self.assertEqual(
            self.assert_call_succeeds("fs_read", path="~/link/secret").payload, "classified"
        )
        self.assert_call_fails("root", "fs_move", source="~/link", destination="~/other")

    def test_concurrent_symlink_swap_contained(self):
        self.write_file("real/secret", "harmless")
        (self.root / "link").symlink_to(self.secret.parent)

        def run_worker(n):
            for name in ("real", "link") * 60:
                if n:
                    self.assertNotIn("classified", self.call_tool("fs_read", path="x/secret").text)
                    self.call_tool("fs_write", path="x/secret", content="!", mode="append")
                elif not self.call_tool("fs_move", source=name, destination="x").is_error:
                    self.assert_call_succeeds("fs_move", source="x", destination=name)
                else:
                    self.call_tool("fs_delete", path="x")

        map_in_parallel(run_worker, range(4))
        self.assertEqual(self.secret.read_text(), "classified")

    def test_home_root_protects_secrets(self):
        for directory in ("bin", ".ssh", ".termux/boot", "apps", "../usr/bin"):
            (self.home / directory).mkdir(parents=True)
        self.install_fake_commands(*sully_mcp.TERMUX_COMMANDS)
        self.run_cli("allow", "all", "~", self.temp_directory)
        self.restart_daemon()
        (self.root / "soft").symlink_to(self.config_file)
        closed = [
            self.config_file,
            self.data_directory,
            "~/.bashrc",
            "~/.ssh",
            "~/.termux/boot/x",
            "~/bin/x",
        ]
        closed += ["~/sully_mcp.py", "~/SULLY_MCP.PY", "~/__pycache__/x.pyc", "soft", "~/storage/x"]
        for path in map(
            str, [*closed, self.temp_directory / "usr/bin/sh", self.bin_directory / "termux-toast"]
        ):
            with self.subTest(path):
                self.assert_unreachable(path, "protected")
                self.assert_call_fails(
                    "protected", "termux_api", command="termux-share", args=[path]
                )
                self.assert_call_fails(
                    "protected", "termux_api", command="termux-storage-get", args=[path]
                )
        self.assert_call_fails(
            "cannot change", "fs_move", source="~", destination=f"{self.temp_directory}/moved"
        )
        self.assert_call_fails("root|protected", "fs_delete", path="~/.config")
        self.assert_call_succeeds("fs_copy", source="~", destination=f"{self.temp_directory}/copy")
        self.assertEqual(sorted(os.listdir(self.temp_directory / "copy")), ["apps", "sully"])
        self.assertEqual(
            self.assert_call_succeeds(
                "fs_find", path=str(self.temp_directory), text=self.admin_token
            ).payload,
            "",
        )

    def test_explicit_root_lifts_protection(self):
        (self.home / ".ssh").mkdir()
        self.run_cli("allow", "~")
        self.run_cli("allow", "~/.ssh")
        self.assert_call_succeeds("fs_write", path="~/.ssh/notes", content="allowed root")

    def test_git_directories_immutable(self):
        for directory in ("project/.git", "bare"):
            self.write_file(f"{directory}/config", "[core]")
            self.write_file(f"{directory}/HEAD", "ref: refs/heads/main")
        (self.root / "link").symlink_to("project/.git")
        self.write_file("evil/config")
        for path in ("project/.git/config", "link/config", "bare/config", "new/.GIT", "evil/HEAD"):
            with self.subTest(path):
                self.assert_call_fails(
                    "protected", "fs_write", path=path, content="x", mode="append"
                )
                self.assert_call_fails("protected", "fs_edit", path=path, old="core", new="x")
                self.assert_call_fails("protected|not a directory", "fs_mkdir", path=path)
                exists = (self.root / path).exists()
                self.assert_call_fails("protected" if exists else "No such", "fs_delete", path=path)
                for tool in ("fs_copy", "fs_move"):
                    self.assert_call_fails(
                        "protected", tool, source="evil/config", destination=path, overwrite=True
                    )
        self.assert_call_fails("protected", "fs_move", source="evil", destination="new/.git")
        self.assert_call_fails("protected", "fs_move", source="project/.git", destination="open")
        self.assert_call_fails(
            "protected", "fs_copy", source="evil", destination="link", pattern="*"
        )

    def test_git_project_transferable(self):
        self.write_file("project/.git/config", "[core]")
        self.write_file("project/.git/HEAD", "ref: refs/heads/main")
        self.assertEqual(
            self.assert_call_succeeds("fs_read", path="project/.git/config").payload, "[core]"
        )
        self.assert_call_succeeds("fs_copy", source="project", destination="copy")
        self.assert_call_succeeds("fs_move", source="copy", destination="moved")
        self.assert_call_succeeds(
            "fs_undo",
            change=self.assert_call_succeeds("fs_delete", path="moved").metadata["change"],
        )
        self.assertEqual((self.root / "moved/.git/config").read_text(), "[core]")

    def test_symlinked_settings_protected(self):
        for name in ("dotfiles/bashrc", "dotfiles/ssh/id", "dotfiles/fish", "dotfiles/readme"):
            self.write_file(f"../{name}")
        links = {
            ".bashrc": "dotfiles/bashrc",
            ".ssh": "dotfiles/ssh",
            ".config/fish/conf.d/a.fish": self.home / "dotfiles/fish",
        }
        for name, target in links.items():
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).symlink_to(target)
        self.run_cli("allow", "~")
        for name in ("dotfiles/bashrc", ".bashrc", "dotfiles/ssh/id", "dotfiles/fish"):
            with self.subTest(name):
                self.assert_unreachable(f"~/{name}", "protected")
        self.assert_call_fails(
            "cannot change", "fs_move", source="~/dotfiles", destination="~/away"
        )
        self.assert_call_succeeds(
            "fs_write", path="~/dotfiles/readme", content="open", mode="overwrite"
        )


# ==== Jobs and profiles ===========================================================================


class JobTest(GatewayTestCase):
    grants = ("shell",)

    def test_short_command_returns_output(self):
        result = self.call_tool("shell_exec", command="echo out; echo err >&2; cat; pwd; exit 3")
        self.assertEqual(result.payload, f"out\nerr\n{self.root}\n")
        self.assertEqual(
            [result.is_error, result.metadata["exit_code"], result.metadata["eof"]], [True, 3, True]
        )

    def test_stdin_passed_verbatim(self):
        self.assertEqual(
            self.assert_call_succeeds("shell_exec", command="cat", stdin=SPECIAL_TEXT).payload,
            SPECIAL_TEXT,
        )
        self.assertEqual(
            self.assert_call_succeeds("shell_exec", command="wc -c", stdin="x" * 900_000).payload,
            "900000\n",
        )

    def test_job_environment(self):
        result = self.assert_call_succeeds("shell_exec", command="echo $NO_COLOR $PAGER $PREFIX")
        self.assertEqual(result.payload, f"1 cat {self.temp_directory}/usr\n")

    def test_running_output_paginated(self):
        command = "for n in $(seq 1 30); do printf '가나🙂%.0s' $(seq 1 500); sleep 0.01; done"
        job = self.assert_call_succeeds("shell_exec", command=command, wait=0).metadata["job"]
        self.assertEqual(
            "".join(self.read_pages("job_output", job=job, limit=7001, wait=5)), "가나🙂" * 15_000
        )
        self.assertEqual(self.assert_call_succeeds("job_output", job=job, offset=-6).payload, "🙂")

    def test_interactive_input_delivered(self):
        job = self.start_job("echo up; read x; echo got $x; cat", interactive=True)
        self.assertEqual(
            self.assert_call_succeeds("job_input", job=job, text="yes\n").payload, "got yes\n"
        )
        self.assert_call_succeeds("job_input", job=job, text="rest", close=True)
        self.assertEqual(
            self.assert_call_succeeds("job_output", job=job, wait=10).payload, "up\ngot yes\nrest"
        )
        self.assert_call_fails("ended", "job_input", job=job, text="x")

    def test_noninteractive_job_rejects_input(self):
        self.assert_call_fails(
            "stdin is closed", "job_input", job=self.start_job("echo up; sleep 9"), text="x"
        )

    def test_buffered_output_drained(self):
        code = (
            "import fcntl, os; fcntl.fcntl(1, 1031, 2**20); os.write(1, bytes(10**6)); os._exit(0)"
        )
        self.call_admin("profiles.upsert", id="burst", command="python3", args=["-c", code])
        self.assertEqual(
            [self.assert_call_succeeds("profile_burst").metadata["size"] for _ in range(3)],
            [10**6] * 3,
        )

    def test_unread_input_limited(self):
        job = self.start_job("echo up; sleep 60", interactive=True)
        large_input = {"job": job, "text": "x" * 1_000_000, "wait": 0}
        is_error = [self.call_tool("job_input", **large_input).is_error for _ in range(6)]
        self.assertEqual(is_error, [False] * 4 + [True] * 2)

    def test_large_output_bounded(self):
        before = self.read_process_status("VmHWM")
        command = "echo first; yes | head -c 200000000; echo the error; exit 1"
        metadata = self.call_tool("shell_exec", command=command, wait=60).metadata
        job = metadata["job"]
        size = 200_000_016
        self.assertEqual(metadata["size"], size)
        self.assertEqual(self.call_tool("job_output", job=job, offset=-10).payload, "the error\n")
        jumped = self.call_tool("job_output", job=job, offset=5 * MIB, limit=10).metadata[
            "next_offset"
        ]
        self.assertEqual(jumped, 4 * MIB + metadata["dropped"] + 10)
        retained = "".join(self.read_pages("job_output", job=job, limit=65536))
        self.assertEqual(retained[:6], "first\n")
        self.assertEqual(len(retained), size - metadata["dropped"])
        self.assertLessEqual(
            sum(x.stat().st_size for x in self.data_directory.glob("jobs/*/[0-9]*")), 8 * MIB
        )
        self.assertLess(self.read_process_status("VmHWM") - before, 8000)

    def start_process_tree(self, **options):
        """Start a process tree that ignores SIGTERM and spans several process groups."""
        command = (
            "trap '' TERM; timeout 100 sleep 100 & setsid sleep 100 & sleep 0.2; echo up; wait"
        )
        job = self.start_job(command, **options)
        self.assertGreater(len(self.list_child_pids()), 2)
        return job

    def test_cancel_kills_process_tree(self):
        job = self.start_process_tree()
        self.assertEqual(
            self.assert_call_succeeds("job_cancel", job=job).metadata["state"], "cancelled"
        )
        self.assertEqual(self.list_child_pids(), [])

    def test_timeout_kills_process_tree(self):
        job = self.start_process_tree(timeout=1)
        result = self.call_tool("job_output", job=job, wait=10)
        self.assertEqual(result.metadata["state"], "timed_out")
        self.assertTrue(result.is_error)
        self.assertEqual(self.list_child_pids(), [])

    def test_cancel_allows_cleanup(self):
        trap = "trap 'printf %200000s; sleep 0.3 && echo saved; exit' TERM; echo up; read x"
        job = self.start_job(trap, interactive=True)
        self.assert_call_succeeds("job_cancel", job=job)
        self.assertEqual(
            self.assert_call_succeeds("job_output", job=job, offset=-6).payload, "saved\n"
        )

    def test_background_child_terminated(self):
        result = self.assert_call_succeeds("shell_exec", command="sleep 100 & echo $!", wait=5)
        self.assertEqual(result.metadata["state"], "exited")
        self.assertEqual(is_alive(int(result.payload)), False)

    def test_daemon_exit_interrupts_jobs(self):
        for end in (
            self.kill_daemon,
            lambda: self.run_cli("stop"),
            lambda: self.run_cli("restart"),
        ):
            with self.subTest(end):
                orphan = self.start_job("setsid sleep 100 & echo up $!; sleep 100")
                unmarked = self.start_job("echo up $$; exec env -i $(command -v sleep) 100")
                end()
                self.start_daemon()
                for job in (orphan, unmarked):
                    result = self.assert_call_succeeds("job_output", job=job)
                    self.assertEqual(result.metadata["state"], "interrupted")
                    self.assertEqual(result.metadata["eof"], True)
                    self.assertFalse(is_alive(int(result.payload.split()[1])))
                self.assertEqual(self.list_child_pids(), [])

    def test_reused_pid_never_signalled(self):
        job = self.start_job("echo up; sleep 100")
        self.kill_daemon()
        time.sleep(0.02)  # Process start times have a resolution of 10 ms.
        with subprocess.Popen(["sleep", "30"], start_new_session=True) as unrelated_process:
            self.addCleanup(unrelated_process.kill)
            with open(self.data_directory / f"jobs/{job}/record", "a") as record:
                print(json.dumps({"pid": unrelated_process.pid}), file=record)
            self.start_daemon()
            self.assertIsNone(unrelated_process.poll())
            unrelated_process.kill()

    def test_newer_job_record_ignored(self):
        (record := self.data_directory / "jobs/newer/record").parent.mkdir()
        record.write_text('{"format":2}\n')
        self.restart_daemon()
        self.assertEqual(self.assert_call_succeeds("job_status").metadata["total"], 0)
        self.assertEqual(record.exists(), True)

    def test_job_outlives_connection(self):
        request = build_tool_request("shell_exec", command="touch a; sleep 0.5; touch b")
        connection = self.begin_request(*request)
        wait_until((self.root / "a").exists)
        connection.close()
        self.assertTrue(wait_until((self.root / "b").exists))

    def test_failed_start_leaves_nothing(self):
        self.assert_call_fails("not a directory", "shell_exec", command="true", cwd="missing")
        self.assert_call_fails("outside", "shell_exec", command="true", cwd="/")
        self.assert_call_fails("NUL", "shell_exec", command="a\0b")
        self.assert_call_fails("128 KiB", "shell_exec", command=": " + "가" * 44_000)
        self.call_admin("profiles.upsert", id="gone", command="no-such-program")
        self.assert_call_fails("no-such-program.*not found", "profile_gone")
        self.assertEqual(self.call_admin("jobs.list")["jobs"], [])
        self.assertEqual(os.listdir(self.data_directory / "jobs"), [])

    def test_long_command_accepted(self):
        self.assert_call_succeeds("shell_exec", command=": " + "x" * 130_000)

    def test_admin_lists_jobs(self):
        finished_job = self.assert_call_succeeds("shell_exec", command="echo hi").metadata["job"]
        running_job = self.start_job("echo up; sleep 99")
        rows = self.call_admin("jobs.list")["jobs"]
        self.assertEqual([row["job"] for row in rows], [running_job, finished_job])

    def test_admin_reads_job_output(self):
        job = self.assert_call_succeeds("shell_exec", command="echo hi").metadata["job"]
        self.assertEqual(self.call_admin("jobs.output", job=job)["output"], "hi\n")

    def test_cleanup_skips_running_jobs(self):
        self.assert_call_succeeds("shell_exec", command="echo hi")
        job = self.start_job("echo up; sleep 99")
        self.assert_call_fails("still running", "job_cleanup", job=job)
        self.assertEqual(self.assert_call_succeeds("job_cleanup").metadata, {"removed": 1})
        self.assertEqual(os.listdir(self.data_directory / "jobs"), [job])

    def test_admin_removes_cancelled_job(self):
        job = self.start_job("echo up; sleep 99")
        self.assertEqual(self.call_admin("jobs.cancel", job=job)["state"], "cancelled")
        self.assertEqual(self.call_admin("jobs.cleanup", job=job), {"removed": 1})
        self.assertEqual(os.listdir(self.data_directory / "jobs"), [])

    def test_job_id_rejects_path(self):
        self.assert_call_fails("no job", "job_status", job="../..")

    def test_deny_cancels_shell_jobs(self):
        self.start_job("echo up; sleep 100")
        self.run_cli("deny", "shell")
        wait_until(lambda: not self.list_child_pids())
        wait_until(lambda: self.call_admin("jobs.list")["jobs"][0]["state"] == "cancelled")

    def test_deny_hides_shell_jobs(self):
        job = self.start_job("echo up; sleep 100")
        self.assertTrue(self.list_child_pids())
        self.call_admin("profiles.upsert", id="p", command="true")
        self.run_cli("deny", "shell")
        self.assert_call_fails("no job", "job_output", job=job)
        self.assertEqual(
            {x for x in self.list_tools() if "job_" in x},
            {"job_output", "job_status", "job_cancel", "job_cleanup"},
        )

    def test_partial_page_includes_tail(self):
        result = self.call_tool("shell_exec", command="seq 100000; echo the error; exit 1")
        tail = result.content[1]["text"]
        self.assertEqual(len(tail), 2000)
        self.assertTrue(tail.endswith("100000\nthe error\n"))
        self.assertEqual(len(self.assert_call_succeeds("shell_exec", command="seq 10").content), 1)

    def test_interactive_call_returns_promptly(self):
        start_time = time.monotonic()
        started = self.assert_call_succeeds(
            "shell_exec", command="python3 -IS -i -q", interactive=True, wait=60
        )
        self.assertEqual(started.payload, ">>> ")
        result = self.assert_call_succeeds(
            "job_input", job=started.metadata["job"], text="6*7\n", wait=60
        )
        self.assertEqual(result.payload, "42\n>>> ")
        self.assertLess(time.monotonic() - start_time, 15)

    def test_job_environment_sanitized(self):
        self.env |= {"GIT_EDITOR": "vi", "MCP_RELEASE_ED25519_PRIVATE_KEY": "planted"}
        self.restart_daemon()
        output = self.assert_call_succeeds("shell_exec", command="env").payload
        self.assertIn("GIT_EDITOR=true", output)
        self.assertNotIn("planted", output)

    def test_terminated_children_reported(self):
        metadata = self.assert_call_succeeds("shell_exec", command="sleep 100 & echo up").metadata
        self.assertEqual(metadata["ended"], ["sleep"])
        self.assertIn("foreground", metadata["hint"])
        self.assertNotIn(
            "ended", self.assert_call_succeeds("shell_exec", command="yes | head -n 1").metadata
        )

    def test_blank_job_cleans_nothing(self):
        self.assert_call_succeeds("shell_exec", command="true")
        self.assert_call_fails("no job", "job_cleanup", job="")
        self.assertEqual(self.assert_call_succeeds("job_status", job="").metadata["total"], 1)


class ProfileTest(GatewayTestCase):
    def test_shell_needs_no_root(self):
        self.run_cli("allow", "shell")
        self.edit_config(roots=[])
        self.assertEqual(
            self.assert_call_succeeds("shell_exec", command="pwd").payload, f"{self.home}\n"
        )

    def add_root_profile(self):
        fields = {
            "command": "printf",
            "args": ["%s,"],
            "allowArgs": True,
            "cwd": "~/sully",
            "trustRoots": True,
        }
        self.call_admin("profiles.upsert", id="root", **fields)

    def add_printing_profiles(self):
        """Add `fixed` and `open`, which print their arguments, $KEY and working directory."""
        code = "import os, sys; print(sys.argv[1:], os.environ['KEY'], os.getcwd())"
        fields = {"command": "python3", "args": ["-c", code, "$HOME"], "env": {"KEY": "k"}}
        self.call_admin("profiles.upsert", id="fixed", readOnly=True, **fields)
        self.call_admin(
            "profiles.upsert", id="open", allowArgs=True, trustRoots=True, cwd="~/sully", **fields
        )

    def test_profile_runs_without_shell(self):
        self.add_printing_profiles()
        self.assertEqual(
            self.assert_call_succeeds("profile_fixed").payload,
            f"['$HOME'] k {self.data_directory}/work\n",
        )
        self.assertEqual(
            self.assert_call_succeeds("profile_open", args=["a; b"]).payload,
            f"['$HOME', 'a; b'] k {self.root}\n",
        )

    def test_profile_restricts_arguments(self):
        self.add_printing_profiles()
        self.assert_call_fails("'args' is unknown", "profile_fixed", args=["x"])
        self.assert_call_fails("start with -", "profile_open", args=["--evil"])

    def test_job_tools_need_profile(self):
        self.assertNotIn("job_status", self.list_tools())
        self.add_printing_profiles()
        self.assertIn("job_status", self.list_tools())

    def test_profile_read_only_hint(self):
        self.add_printing_profiles()
        self.assertEqual(
            [
                self.list_tools()[f"profile_{x}"]["annotations"]["readOnlyHint"]
                for x in ("fixed", "open")
            ],
            [True, False],
        )

    def test_invalid_profile_id_rejected(self):
        self.assert_admin_fails("id must", "profiles.upsert", id="a b", command="true")

    def test_profile_removal(self):
        self.add_printing_profiles()
        self.call_admin("profiles.remove", id="open")
        self.assert_admin_fails("no id", "profiles.remove", id="open")
        self.assertEqual(
            [(x["id"], x["env"]) for x in self.call_admin("profiles.list")["profiles"]],
            [("fixed", ["KEY"])],
        )

    def test_path_arguments_contained(self):
        (self.home / "notes").mkdir()
        (self.root / "link").symlink_to(self.config_file)
        for name, cwd in {"root": "~/sully", "own": "~/notes", "home": "~", "ours": None}.items():
            self.call_admin(
                "profiles.upsert",
                id=name,
                command="printf",
                args=["%s,"],
                allowArgs=True,
                trustRoots=True,
                cwd=cwd,
            )
            with self.subTest(name):
                plain = ["Token", "a b", "x/y", "HEAD", "me@example.org", "", f"{self.root}/a"]
                self.assertEqual(
                    self.assert_call_succeeds(f"profile_{name}", args=plain[:5]).payload.count(","),
                    5,
                )
                self.assert_call_succeeds(f"profile_{name}", args=plain[6:])
                for word in (self.config_file, self.root / "link", "..", "/", "if=/etc", "~/.ssh"):
                    self.assert_call_fails(
                        "outside|protected", f"profile_{name}", args=["Token", str(word)]
                    )
        self.assert_call_fails("outside", "profile_root", args=["../.config/sully-mcp/config.json"])
        self.assert_call_fails("protected", "profile_home", args=["."])

    def test_directory_argument_symlinks_checked(self):
        self.add_root_profile()
        (self.root / "link").symlink_to(self.config_file)
        self.assert_call_fails("link. is outside", "profile_root", args=["."])
        (self.root / "link").unlink()
        (self.root / "python").symlink_to(sys.executable)
        self.assert_call_succeeds("profile_root", args=["."])

    def test_git_path_argument_rejected(self):
        self.add_root_profile()
        self.assert_call_fails("protected", "profile_root", args=["p/.git/config"])
        self.write_file("store/HEAD", "ref: refs/heads/main")
        self.assert_call_fails("protected", "profile_root", args=["store/config"])

    def test_default_description_shows_command(self):
        args = ["report.py", "--api-key", "hunter22"]
        self.call_admin("profiles.upsert", id="p", command="/usr/bin/python", args=args)
        description = self.list_tools()["profile_p"]["description"]
        self.assertEqual(description, "Run `python report.py --api-key '***'` as a job.")


class TrustRootsTest(GatewayTestCase):
    def assert_profile_refused(self, **fields):
        with self.subTest(**fields):
            profile_id = secrets.token_hex(4)
            fields = {"command": "true"} | fields
            self.assert_admin_fails("trustRoots", "profiles.upsert", id=profile_id, **fields)
            self.assertNotIn(profile_id, self.read_config()["profiles"])

    def assert_profile_runs(self, **fields):
        with self.subTest(**fields):
            self.call_admin("profiles.upsert", id="p", **{"command": "true"} | fields)
            self.assertEqual(self.assert_call_succeeds("profile_p").metadata["exit_code"], 0)

    def import_untrusted_upstream(self):
        servers = {"up": self.build_upstream_entry("up", cwd="~/sully")}
        return self.run_cli("admin", "upstreams.import", json.dumps({"servers": servers})).stdout

    def test_each_field_checked(self):
        self.assert_profile_refused(command="~/sully/report")
        self.assert_profile_refused(cwd="~/sully")
        self.assert_profile_refused(args=[f"{self.root}/report.py"])
        self.assert_profile_refused(env={"PYTHONPATH": str(self.root)})
        self.assert_profile_refused(args=["~/sully/data.csv"], readOnly=True)

    def test_values_split_into_words(self):
        values = [
            "--config=~/sully/a",
            "a=b:~/sully:c",
            "cd ~/sully; make",
            "cd ~/sully&&make",
            f"exec(open('{self.root}/a').read())",
            'python "$HOME/sully/a"',
            "python ${HOME}/sully/a",
            "true\n~/sully/a",
            f"-I{self.root}",
            f"file://{self.root}/a",
        ]
        for value in values:
            self.assert_profile_refused(args=[value])

    def test_quoted_home_variable_detected(self):
        self.assert_profile_refused(args=["-c", 'python "$HOME"/sully/a'])

    def test_env_value_split_into_words(self):
        self.assert_profile_refused(env={"PATH": f"/usr/bin:{self.root}/bin"})
        self.assert_profile_refused(env={"NODE_OPTIONS": f"--require {self.root}/a.js"})

    def test_root_with_space_detected(self):
        (self.home / "my notes").mkdir()
        self.run_cli("allow", "~/my notes")
        self.assert_profile_refused(args=[f"{self.home}/my notes/a.py"])

    def test_embedded_root_with_space_detected(self):
        (self.home / "my notes").mkdir()
        self.run_cli("allow", "~/my notes")
        self.assert_profile_refused(args=[f"--config={self.home}/my notes/a.py"])
        self.assert_profile_refused(args=["-c", f"python '{self.home}/my notes/a.py'"])
        self.assert_profile_refused(env={"PYTHONPATH": f"/usr/lib:{self.home}/my notes"})

    def test_relative_path_resolved_against_cwd(self):
        (self.home / "project").mkdir()
        self.assert_profile_refused(cwd="~", args=["sully/report.py"])
        self.assert_profile_refused(cwd="~/project", args=["../sully"])
        self.assert_profile_refused(args=["../../../../sully/report.py"])

    def test_symlink_into_root_refused(self):
        (self.home / "link").symlink_to(self.root)
        self.assert_profile_refused(cwd="~/link")
        self.assert_profile_refused(args=["~/link/report.py"])

    def test_symlink_inside_root_refused(self):
        (self.root / "tools").symlink_to(self.bin_directory)
        self.assert_profile_refused(command="~/sully/tools/true")

    def test_command_symlink_into_root_refused(self):
        (self.home / "bin").mkdir()
        (self.home / "bin/report").symlink_to(self.write_file("report.py"))
        self.assert_profile_refused(command="~/bin/report")

    def test_command_on_path_resolved(self):
        script = self.write_file("report.py")
        script.chmod(0o755)
        (self.bin_directory / "report").symlink_to(script)
        self.assert_profile_refused(command="report")

    def test_storage_counts_while_off(self):
        shared = self.create_shared_storage()
        for path in ("~/storage/shared/a.py", f"{shared}/a.py", "/storage/emulated/0/a.py"):
            self.assert_profile_refused(args=[path])

    def test_unrelated_paths_accepted(self):
        self.assert_profile_runs(args=["~/sully-tools/a.py", "sully", "https://a.example/sully"])
        self.assert_profile_runs(cwd="~")

    def test_protected_paths_exempt(self):
        self.write_file(self.home / "bin/report.sh", "true")
        self.run_cli("allow", "~")
        self.assert_profile_runs(command="sh", args=[f"{self.home}/bin/report.sh"])
        self.assert_profile_runs(args=["~/.config/tool.toml"], cwd="~/bin")

    def test_default_cwd_exempt(self):
        self.run_cli("allow", "~")
        self.assert_profile_runs(args=["data.csv", "."])

    def test_trusted_profile_runs(self):
        self.write_file("report.sh", "true")
        self.assert_profile_runs(command="sh", args=["report.sh"], cwd="~/sully", trustRoots=True)

    def test_added_argument_checked(self):
        script = self.write_file("a.sh", f"touch '{self.home}/ran'")
        self.call_admin("profiles.upsert", id="p", command="sh", allowArgs=True)
        for argument in (str(script), "~/sully/a.sh", "../../../../sully/a.sh", f"x={script}"):
            with self.subTest(argument):
                self.assert_call_fails("trustRoots", "profile_p", args=[argument])
        self.assertFalse((self.home / "ran").exists())

    def test_added_plain_word_accepted(self):
        self.call_admin("profiles.upsert", id="p", command="printf", allowArgs=True)
        self.assertEqual(self.assert_call_succeeds("profile_p", args=["hello"]).payload, "hello")

    def test_message_gives_remedies(self):
        self.assert_admin_fails(
            r"~/sully/report\.py.*its own code.*~/bin.*trustRoots=true",
            "profiles.upsert",
            id="p",
            command="python3",
            args=["~/sully/report.py"],
        )

    def test_stored_profile_kept_unstarted(self):
        profiles = {"p": {"command": "touch", "args": ["ran"], "cwd": "~/sully"}}
        self.edit_config(profiles=profiles)
        self.restart_daemon()
        self.assert_call_fails("trustRoots", "profile_p")
        self.call_admin("profiles.upsert", id="other", command="true")
        self.assertEqual(self.read_config()["profiles"]["p"], profiles["p"])
        self.assertEqual(self.list_names(), [])

    def test_doctor_lists_stored_entries(self):
        self.edit_config(profiles={"build": {"command": "true", "cwd": "~/sully"}})
        self.add_upstream("notes", cwd="~/sully")
        output = self.run_cli("doctor", exit_code=1).stdout
        self.assertRegex(output, "Profile build .*~/sully.*trustRoots")
        self.assertRegex(output, "Upstream notes .*~/sully.*trustRoots")

    def test_import_stores_without_starting(self):
        self.import_untrusted_upstream()
        self.assertEqual(self.list_exposed_tools(), [])
        self.assertEqual(self.read_config()["upstreams"]["up"]["cwd"], "~/sully")
        self.assertEqual(self.read_upstream_messages("up", "started"), [])

    def test_import_prints_working_command(self):
        (report,) = json.loads(self.import_untrusted_upstream())["result"]["servers"]
        words = shlex.split(report["toTrust"])
        self.run_cli(*words[words.index("admin") :])
        self.assert_call_succeeds("up__do")

    def test_later_root_blocks_profile(self):
        (self.home / "project").mkdir()
        self.assert_profile_runs(cwd="~/project")
        self.run_cli("allow", "~/project")
        self.assert_call_fails("trustRoots", "profile_p")

    def test_later_root_blocks_upstream(self):
        (self.home / "project").mkdir()
        self.add_upstream("up", cwd="~/project")
        self.assert_call_succeeds("up__do")
        self.run_cli("allow", "~/project")
        self.restart_daemon()
        self.assert_call_fails("trustRoots", "up__do")

    def test_named_file_stays_accessible(self):
        path = self.write_file("data.csv", "1")
        self.assert_profile_runs(command="cat", args=[str(path)], trustRoots=True)
        self.assertEqual(self.list_result_names("fs_list"), ["data.csv"])
        self.assert_call_succeeds("fs_edit", path="data.csv", old="1", new="2")


# ==== Termux ======================================================================================

# Output that Termux:API prints with exit code 0, and the pattern of the resulting error.
TERMUX_ERROR_PATTERNS = {
    '{"error": "Please grant it"}': "Please grant it.*ACCESS_FINE_LOCATION",
    '{\n "API_ERROR": "No fix"\n}\n': "No fix",
    "ERROR: bad": "ERROR: bad",
    '{"latitude": 1': "reported",
    "": "No response.*doctor",
    "Termux:API is not yet available on Google Play - see": "F-Droid",
}


class TermuxApiTest(GatewayTestCase):
    grants = ("all",)
    has_termux_api = True
    patch = "sully_mcp.TERMUX_TIMEOUT = 3\nsully_mcp.HELPER_TIMEOUT = 3"

    def assert_no_command_ran(self):
        wait_until(lambda: self.read_termux_calls("wake-lock"))
        self.assertEqual([call["command"] for call in self.read_fake_calls()], ["termux-wake-lock"])

    def test_startup_only_acquires_lock(self):
        self.list_tools()
        self.assert_no_command_ran()

    def test_full_tool_list_size(self):
        self.run_cli("allow", "shell")
        listing = self.send_request(*build_stateless_request("tools/list"))
        self.assertLessEqual(len(listing.body), 20_000)
        self.assertLessEqual(len(listing.json["result"]["tools"]), 40)

    def test_default_tool_list_size(self):
        self.edit_config(grants=["files", "device"])
        self.assertLessEqual(
            len(self.send_request(*build_stateless_request("tools/list")).body), 13_000
        )
        self.assertNotIn("contact-list", self.list_tools()["termux_api"]["description"])

    def test_notification_text_passed_verbatim(self):
        self.assert_call_succeeds(
            "termux_notification", content=SPECIAL_TEXT, title=SPECIAL_TEXT, id="n1", sound=True
        )
        self.assertEqual(
            self.read_termux_calls("notification")[0]["args"],
            ["-t", SPECIAL_TEXT, "-i", "n1", "--sound"],
        )
        self.assertEqual(self.read_termux_calls("notification")[0]["stdin"], SPECIAL_TEXT)

    def test_sms_recipient_normalized(self):
        self.assert_call_succeeds(
            "termux_sms_send", to="\u202a+44 (0)20 7946-0000\u202c", text=SPECIAL_TEXT, slot=0
        )
        self.assertEqual(
            self.read_termux_calls("sms-send")[0]["args"], ["-n", "+442079460000", "-s", "0"]
        )
        self.assertEqual(self.read_termux_calls("sms-send")[0]["stdin"], SPECIAL_TEXT)

    def test_text_passed_on_stdin(self):
        for name in ("toast", "tts_speak", "clipboard_set"):
            self.assert_call_succeeds(f"termux_{name}", text=SPECIAL_TEXT)
        self.call_termux_api("share", stdin=SPECIAL_TEXT)
        for name in ("toast", "tts-speak", "clipboard-set", "share"):
            with self.subTest(name):
                self.assertEqual(self.read_termux_calls(name)[0]["stdin"], SPECIAL_TEXT)

    def test_echo_option_text_padded(self):
        self.assert_call_succeeds("termux_toast", text="-n")
        self.assertEqual(self.read_termux_calls("toast")[0]["stdin"], "-n ")

    def test_error_output_fails_call(self):
        for reply, error_pattern in TERMUX_ERROR_PATTERNS.items():
            with self.subTest(reply):
                self.stub_termux_command("location", reply=reply)
                self.assert_call_fails(error_pattern, "termux_location")

    def test_clipboard_output_never_parsed(self):
        for reply in TERMUX_ERROR_PATTERNS:
            with self.subTest(reply):
                self.stub_termux_command("clipboard-get", reply=reply)
                self.assertEqual(self.assert_call_succeeds("termux_clipboard_get").payload, reply)

    def test_command_specific_errors_detected(self):
        others = {
            "fingerprint": '{"errors": [], "auth_result": "AUTH_RESULT_FAILURE"}',
            "speech-to-text": "}\n",
            "nfc": "",
            "vibrate": "termux-vibrate: illegal option",
        }
        for name, reply in others.items():
            with self.subTest(name):
                self.stub_termux_command(name, reply=reply)
                self.assertRegex(
                    self.call_termux_api(name, *["-r", "short"] * (name == "nfc")).text,
                    "reported|No response",
                )
        self.assert_call_fails("No response", "termux_volume")

    def test_sensor_output_compacted(self):
        self.stub_termux_command("sensor", reply='{\n "a": 1\n}\n{\n "a": 2\n}\n')
        self.assertEqual(self.call_termux_api("sensor", "-s", "light").payload, '{"a":1}\n{"a":2}')
        self.assertEqual(self.read_termux_calls("sensor")[0]["args"], ["-s", "light", "-n", "1"])

    def test_contact_list_paginated(self):
        people = [{"name": f"사람 {n}", "number": str(n)} for n in range(1500)]
        self.stub_termux_command("contact-list", reply=json.dumps(people, indent=2))
        pages = self.read_pages("termux_api", command="termux-contact-list")
        self.assertEqual([json.loads(x) for page in pages for x in page.split("\n")], people)

    def test_sms_list_newest_first(self):
        self.stub_termux_command("sms-list", reply='[{"body": "old"}, {"body": "new"}]')
        result = self.assert_call_succeeds("termux_sms_list", limit=2, offset=4)
        self.assertEqual(
            result.text, '{"next_offset":6,"eof":false}\n{"body":"new"}\n{"body":"old"}'
        )

    def test_empty_photo_rejected(self):
        self.assert_call_fails("empty", "termux_camera_photo", path="a.jpg")
        self.assertEqual(self.list_names(), [])

    def test_photo_creates_new_file(self):
        self.stub_termux_command("camera-photo", photo=JPEG)
        result = self.assert_call_succeeds("termux_camera_photo", path="my trip/a.jpg", camera=1)
        self.assertEqual(base64.b64decode(result.content[1]["data"]), JPEG)
        self.assert_call_fails("exists", "termux_camera_photo", path="my trip/a.jpg")
        self.assert_call_fails("outside", "termux_camera_photo", path="../a.jpg")
        self.assertEqual(self.list_names(), ["my trip", "my trip/a.jpg"])
        self.assertEqual(len(self.read_termux_calls("camera-photo")), 1)

    def test_unsafe_arguments_rejected(self):
        self.write_file("a.jpg")
        attempts = [
            ("microphone-record", "-f", "r.m4a", "-l", "x[$(touch pwned)]"),
            ("microphone-record", "-f", "r.m4a", "-l", "0"),
            ("microphone-record", "-f", "a.jpg"),
            ("microphone-record", "-d"),
            ("notification", "--action", "touch pwned"),
            ("sms-send", "-n", "123", "hi"),
            ("sms-list", "--message-selection=1"),
            ("job-scheduler", "--script", "a.jpg"),
            ("usb", "-e", "sh"),
            ("wake-unlock",),
            ("../bin/sh",),
            ("dialog", "speech"),
            ("dialog", "-p"),
            ("notification-channel", "-d", "termux-notification"),
            ("share", "-d", "a.jpg"),
            ("share", "-t", "a --es file /x", "a.jpg"),
            ("share", "/proc/self/environ"),
            ("wallpaper", "-u", "https://example.invalid/"),
            ("open-url", "https://example.invalid/", "com.app"),
            ("open-url", "intent://x"),
            ("open", "content://x"),
            ("brightness", "1 --ez x"),
            ("telephony-call", "*21*1#"),
        ]
        for attempt in attempts:
            with self.subTest(attempt):
                self.assertTrue(self.call_termux_api(*attempt).is_error, attempt)
        self.run_cli("deny", "contacts")
        self.assertIn("allow contacts", self.call_termux_api("contact-list").text)
        self.assert_no_command_ran()

    def test_help_runs_no_command(self):
        self.assertIn("-f NEWFILE", self.call_termux_api("microphone-record", help=True).payload)
        self.assert_no_command_ran()

    def test_path_argument_resolved(self):
        self.write_file("a.jpg")
        self.call_termux_api("share", "a.jpg", "-a", "send")
        self.assertEqual(
            self.read_termux_calls("share")[0]["args"], ["-a", "send", f"{self.root}/a.jpg"]
        )

    def test_unresponsive_command_times_out(self):
        self.stub_termux_command("battery-status", delay=100)
        self.assert_call_fails("outcome is unknown.*doctor", "termux_battery_status")
        self.assertEqual(self.list_child_pids(), [])
        self.assertEqual(len(self.read_termux_calls("battery-status")), 1)

    def test_timeout_releases_sensor(self):
        self.stub_termux_command("sensor", delay=100)
        self.assertIn("unknown", self.call_termux_api("sensor", "-a", timeout=1).text)
        self.assertEqual(self.list_child_pids(), [])
        self.assertEqual(self.read_termux_calls("sensor")[-1]["args"], ["-c"])

    def test_doctor_reports_unresponsive_app(self):
        self.stub_termux_command("battery-status", delay=100)
        self.assertIn("app does not respond", self.run_cli("doctor", exit_code=1).stdout)

    def test_speech_commands_serialized(self):
        self.stub_termux_command("tts-speak", delay=0.4)
        map_in_parallel(lambda _: self.assert_call_succeeds("termux_tts_speak", text="a"), range(3))
        times = [x["time"] for x in self.read_termux_calls("tts-speak")]
        self.assertGreater(min(b - a for a, b in itertools.pairwise(times)), 0.4)

    def test_rejected_sms_can_retry(self):
        message = {"to": "(555) 555-0100", "text": "hi"}
        self.stub_termux_command("sms-send", reply='{"error": "no permission"}')
        self.assert_call_fails("no permission", "termux_sms_send", **message)
        self.stub_termux_command("sms-send", reply="")
        self.assert_call_succeeds("termux_sms_send", **message)
        self.assertEqual(len(self.read_termux_calls("sms-send")), 2)

    def test_concurrent_sms_sent_once(self):
        message = {"to": "(555) 555-0100", "text": "hi"}
        results = map_in_parallel(lambda _: self.call_tool("termux_sms_send", **message), range(4))
        self.assertEqual(sum("handed to Android" in result.text for result in results), 1)
        self.assertEqual(len(self.read_termux_calls("sms-send")), 1)

    def test_sms_deduplication_survives_kill(self):
        self.assert_call_succeeds("termux_sms_send", to="(555) 555-0100", text="hi")
        self.kill_daemon()
        self.start_daemon()
        self.assert_call_fails("repeat", "termux_sms_send", to="555.555.0100", text="hi")
        self.assertEqual(len(self.read_termux_calls("sms-send")), 1)

    def test_repeat_resends_sms(self):
        self.assert_call_succeeds("termux_sms_send", to="555", text="hi")
        self.assert_call_succeeds("termux_sms_send", to="555", text="hi", repeat=True)
        self.assertEqual(len(self.read_termux_calls("sms-send")), 2)

    def test_multiple_recipients_rejected(self):
        self.assert_call_fails("one phone number", "termux_sms_send", to="1,2", text="x")
        self.assert_no_command_ran()

    def test_sms_timeout_blocks_resend(self):
        self.stub_termux_command("sms-send", delay=100)
        self.assert_call_fails("unknown", "termux_sms_send", to="555", text="slow")
        self.assert_call_fails("repeat", "termux_sms_send", to="555", text="slow")
        self.assertEqual(len(self.read_termux_calls("sms-send")), 1)

    def test_killed_sms_blocks_resend(self):
        self.write_script("termux-sms-send", "kill -9 $$")
        self.assert_call_fails("No response", "termux_sms_send", to="555", text="killed")
        self.assert_call_fails("repeat", "termux_sms_send", to="555", text="killed")

    def test_cancellation_terminates_command(self):
        self.stub_termux_command("dialog", delay=100)
        params = {"name": "termux_api", "arguments": {"command": "termux-dialog"}}
        session = self.open_session()
        other = self.open_session()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pending = pool.submit(self.send_rpc, session, "tools/call", params, 7)
            wait_until(lambda: self.read_termux_calls("dialog"))
            self.send_rpc(other, "notifications/cancelled", {"requestId": 7}, None)
            self.assertRaises(concurrent.futures.TimeoutError, pending.result, 0.3)
            self.send_rpc(session, "notifications/cancelled", {"requestId": 7}, None)
            self.assertIsNone(pending.result(5).json)
            self.assertEqual(self.list_child_pids(), [])

    def test_disconnect_terminates_command(self):
        self.stub_termux_command("dialog", delay=100)
        connection = self.begin_request(*build_tool_request("termux_api", command="termux-dialog"))
        wait_until(lambda: self.read_termux_calls("dialog"))
        self.assertTrue(self.list_child_pids())
        connection.close()
        wait_until(lambda: not self.list_child_pids())

    def test_permissions_report(self):
        self.stub_termux_command("battery-status", reply='{"percentage": 5}')
        report = json.loads(self.run_cli("permissions", "--json").stdout)
        self.assertEqual(
            list(report["groups"]),
            ["device", "communication", "media", "interaction", "automation"],
        )
        row = {"command": "termux-camera-photo", "found": True, "grant": "camera", "granted": True}
        self.assertIn(row | {"android": {"CAMERA": "unknown"}}, report["groups"]["media"])

    def test_doctor_reports_missing_storage(self):
        self.stub_termux_command("battery-status", reply='{"percentage": 5}')
        self.assertIn("termux-setup-storage", self.run_cli("doctor", exit_code=1).stdout)

    def test_reports_explain_app_setup(self):
        self.stub_termux_command("battery-status", reply='{"percentage": 5}')
        self.run_cli("deny", "storage")
        for name in ("doctor", "permissions"):
            with self.subTest(name):
                self.assertRegex(
                    self.run_cli(name).stdout, "(?s)same signing source.*Restart the gateway"
                )

    def test_doctor_reports_readable_config(self):
        self.stub_termux_command("battery-status", reply='{"percentage": 5}')
        self.config_file.chmod(0o644)
        self.assertIn("chmod 600", self.run_cli("doctor", exit_code=1).stdout)

    def test_pending_output_path_reserved(self):
        self.write_file("trap/plain")
        (self.root / "trap/got").symlink_to(self.config_file)
        self.assertEqual(
            self.call_termux_api("storage-get", "new/got").metadata["state"], "requested"
        )
        self.assert_call_fails(
            "may still open", "fs_move", source="trap/got", destination="new/got"
        )
        deleted = self.assert_call_succeeds("fs_delete", path="new")
        self.assert_call_fails("may still open", "fs_move", source="trap", destination="new")
        self.assert_call_succeeds("fs_undo", change=deleted.metadata["change"])
        self.assert_call_fails(
            "may still open", "fs_move", source="trap/plain", destination="new/got"
        )
        self.assert_call_succeeds("fs_move", source="trap/got", destination="new/other")

    def test_written_output_path_released(self):
        self.assertEqual(
            self.call_termux_api("storage-get", "new/got").metadata["state"], "requested"
        )
        self.write_file("new/got", "picked")
        self.assert_call_succeeds(
            "fs_undo",
            change=self.assert_call_succeeds("fs_delete", path="new/got").metadata["change"],
        )
        self.assert_call_succeeds("fs_edit", path="new/got", old="picked", new="edited")

    def test_ambiguous_path_rejected(self):
        attempts = [
            ("media-scan", f"x,{self.home}/a"),
            ("open", "..%2F.config%2Fsully-mcp%2Fconfig.json"),
            ("open", "a#b"),
            ("open", "a?b"),
            ("share", "ends in\\"),
            ("wallpaper", "-f", "two\nlines"),
        ]
        for name, *options, path in attempts:
            with self.subTest(path):
                self.write_file(path)
                self.assertIn("misread", self.call_termux_api(name, *options, path).text)
        self.assert_no_command_ran()

    def test_recursive_scan_rejects_symlink(self):
        (self.write_file("linking/a").parent / "out").symlink_to(self.home)
        self.assertIn(
            "is a symlink", self.call_termux_api("media-scan", "-r", "-v", "linking").text
        )
        self.assert_no_command_ran()

    def test_protected_output_path_rejected(self):
        self.assertIn("protected", self.call_termux_api("storage-get", "p/.git/config").text)
        self.assert_no_command_ran()

    def test_paths_require_files_grant(self):
        self.write_file("linking/a")
        self.run_cli("deny", "files")
        self.assertIn("allow files", self.call_termux_api("share", "linking/a").text)
        self.assert_call_fails("allow files", "termux_camera_photo")
        self.assert_no_command_ran()

    def test_failure_creates_no_directory(self):
        self.assertIn(
            "not allowed", self.call_termux_api("microphone-record", "-f", "p/q/r", "-l", "0").text
        )
        self.stub_termux_command("microphone-record", reply='{"error": "no permission"}')
        self.assertIn(
            "no permission", self.call_termux_api("microphone-record", "-f", "p/q/r").text
        )
        self.assertEqual(self.list_names(), [])

    def test_recording_creates_parent_directories(self):
        self.stub_termux_command("microphone-record", reply="Recording started")
        self.call_termux_api("microphone-record", "-f", "p/q/r")
        self.assertEqual(self.list_names(), ["p", "p/q"])

    def test_download_requires_shared_storage(self):
        url = "https://example.invalid/a"
        self.assertIn(
            "only to shared storage", self.call_termux_api("download", "-p", "a", url).text
        )

    def test_download_pads_trailing_backslash(self):
        url = "https://example.invalid/a"
        result = self.call_termux_api(
            "download", "-p", f"{self.create_shared_storage()}/a", "-t", "a\\", url
        )
        self.assertEqual(result.metadata, {"state": "requested"})
        self.assertEqual(self.read_termux_calls("download")[0]["args"][3], "a\\ ")

    def test_blank_text_rejected(self):
        self.assert_call_fails("blank", "termux_sms_send", to="555", text=" \n")
        self.assert_call_fails("blank", "termux_toast", text="")

    def test_zero_volume_needs_stream(self):
        self.call_tool("termux_volume", stream="", volume=0)
        self.assert_call_succeeds("termux_volume", volume=0)
        self.assertEqual(
            [x["args"] for x in self.read_termux_calls("volume")], [[], ["music", "0"]]
        )

    def test_sms_state_is_requested(self):
        self.assertIn(
            "requested",
            self.assert_call_succeeds("termux_sms_send", to="555", text="x").metadata["state"],
        )

    def test_low_priority_omitted(self):
        for priority in ("min", "low", "high"):
            self.assert_call_succeeds(
                "termux_notification", content="word " * 20, priority=priority
            )
        calls = self.read_termux_calls("notification")
        self.assertEqual([call["args"] for call in calls], [[], [], ["--priority", "high"]])

    def test_long_notification_expandable(self):
        self.assert_call_succeeds("termux_notification", content="word " * 20)
        self.assertIn("\n", self.read_termux_calls("notification")[0]["stdin"].strip())

    def test_alarm_uses_fixed_template(self):
        self.assert_call_succeeds(
            "termux_alarm", time="7:05", days=["mon", "sun"], label="-a b; $(x)"
        )
        result = self.assert_call_succeeds("termux_alarm", minutes="90", time="", days="", label="")
        self.assertEqual(result.metadata["state"], "requested")
        start = "start --user 0 --check-draw-over-apps-permission -a android.intent.action."
        expected = [
            "SET_ALARM --ez X.SKIP_UI true --ei X.HOUR 7 --ei X.MINUTES 5 --eial X.DAYS 1,2"
            " --es X.MESSAGE -a b; $(x)",
            "SET_TIMER --ez X.SKIP_UI true --ei X.LENGTH 5400",
        ]
        calls = [x["args"] for x in self.read_fake_calls() if x["command"] == "am"]
        for args, middle in zip(calls, expected, strict=True):
            line = " ".join(args).replace("android.intent.extra.alarm", "X")
            self.assertEqual(line, f"{start}{middle}")
        self.assertIn("-a b; $(x)", calls[0])

    def test_invalid_alarm_rejected(self):
        for arguments in ({}, {"time": "24:00"}, {"time": "7:00", "minutes": 1}, {"minutes": 1441}):
            with self.subTest(arguments):
                self.assert_call_fails("time|minutes", "termux_alarm", **arguments)

    def test_raw_am_command_rejected(self):
        self.assertIn("termux_alarm", self.call_tool("termux_api", command="am").text)

    def test_alarm_error_reported(self):
        self.write_script("am", "echo Starting; echo 'Error: no Display over other apps' >&2")
        self.assert_call_fails("Display over other apps", "termux_alarm", minutes=1)

    def test_sms_sender_normalized(self):
        stored = ["+821012345678", "010-1234-5678", "+821992345678", "XY-BANK", "15678", "5678"]
        messages = json.dumps([{"number": number, "type": "inbox"} for number in stored])
        (self.bin_directory / "termux-sms-list").write_text(f"""#!{sys.executable} -IS
import fnmatch, json, sys
like = sys.argv[-1].replace("%", "*").lower()
print(json.dumps([x for x in {messages} if fnmatch.fnmatch(x["number"].lower(), like)]))
""")
        cases = {
            "010 1234 5678": stored[:2],
            "+82 10-1234-5678": stored[:2],
            "xy-bank": ["XY-BANK"],
        }
        for number, expected in (cases | {"5678": ["5678"]}).items():
            with self.subTest(number):
                lines = self.assert_call_succeeds(
                    "termux_sms_list", number=number
                ).payload.splitlines()
                self.assertCountEqual([json.loads(line)["number"] for line in lines], expected)
        self.assertEqual(
            self.assert_call_succeeds("termux_sms_list", number="5678", box="sent").payload, ""
        )

    def test_match_filters_entries(self):
        people = [
            {"name": "Émile", "number": "(555) 555-0100"},
            {"name": self.admin_token, "number": "2"},
        ]
        self.stub_termux_command("contact-list", reply=json.dumps(people))
        for match, total in {
            "emi": 1,
            "5555550100": 1,
            "name": 0,
            self.admin_token[:20]: 0,
            "": 2,
        }.items():
            with self.subTest(match):
                self.assertEqual(
                    self.call_termux_api("contact-list", match=match).metadata["total"], total
                )

    def test_slow_commands_block_nothing(self):
        for name in ("tts-speak", "location", "dialog", "fingerprint"):
            self.stub_termux_command(name, delay=100)
        waiting = [
            self.run_in_background(self.call_termux_api, name) for name in ("dialog", "fingerprint")
        ]
        waiting.append(
            self.run_in_background(self.call_tool, "termux_tts_speak", text="word " * 100)
        )
        waiting.append(self.run_in_background(self.call_tool, "termux_location", provider="gps"))
        wait_until(lambda: len(self.read_fake_calls()) == 5)
        self.assert_call_succeeds("fs_list")
        self.assert_call_succeeds("termux_toast", text="x")
        self.assertFalse(any(call.done() for call in waiting))


# Prints the rows that -l and -o select from a newest-first file, oldest first, as Termux:API does.
FAKE_HISTORY_COMMAND = """
import json, sys, time
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
rows, delay = json.load(open(sys.argv[0] + ".json"))
time.sleep(delay)
print(json.dumps(rows[int(options.get("-o", 0)) :][: int(options.get("-l", 10))][::-1], indent=2))
"""


class HistoryTest(GatewayTestCase):
    """Row N of 3,000 is N hours older than 2026-06-01 00:00, and each 700th is Kim's."""

    grants = ("all",)
    has_termux_api = True
    kim_indexes = (699, 1399, 2099, 2799)

    def setUp(self):
        super().setUp()
        self.install_history()

    def install_history(self, delay=0):
        for name, keys in {
            "sms-list": ("body", "number", "received"),
            "call-log": ("name", "phone_number", "date"),
        }.items():
            rows = []
            for index in range(3000):
                date = datetime.datetime(2026, 6, 1) - datetime.timedelta(hours=index)
                sender = (
                    ("Kim", "+82 10-7777-1234") if index in self.kim_indexes else ("Lee", "555")
                )
                rows.append(dict(zip(keys, (*sender, str(date)), strict=True), _id=index))
            command = self.bin_directory / f"termux-{name}"
            command.write_text(f"#!{sys.executable} -IS\n{FAKE_HISTORY_COMMAND}")
            command.with_suffix(".json").write_text(json.dumps([rows, delay]))

    def parse_indexes(self, *pages):
        return tuple(json.loads(line)["_id"] for page in pages for line in page.splitlines())

    def assert_both_return(self, expected, **arguments):
        for tool, command in {
            "termux_sms_list": {},
            "termux_api": {"command": "termux-call-log"},
        }.items():
            with self.subTest(tool):
                pages = self.read_pages(tool, **command, **arguments)
                self.assertEqual(self.parse_indexes(*pages), tuple(expected))

    def test_default_is_newest_ten(self):
        result = self.call_termux_api("call-log")
        self.assertEqual(self.parse_indexes(result.payload), tuple(range(10)))
        self.assertEqual(result.metadata, {"next_offset": 10, "eof": False})

    def test_call_log_options_select_page(self):
        result = self.call_termux_api("call-log", "-l", "2", "-o", "5")
        self.assertEqual(self.parse_indexes(result.payload), (5, 6))

    def test_match_searches_all_rows(self):
        self.assert_both_return(self.kim_indexes, match="kim")

    def test_match_compares_numbers(self):
        self.assert_both_return(self.kim_indexes, match="01077771234")

    def test_match_ignores_keys(self):
        self.assert_both_return((), match="number")

    def test_after_ends_search(self):
        self.assert_both_return(self.kim_indexes[:2], match="kim", after="2026-04-01")

    def test_pages_return_each_row_once(self):
        self.assert_both_return(range(31 * 24 + 1), after="2026-05-01")

    def test_limit_pages_matches(self):
        pages = self.read_pages("termux_sms_list", match="kim", limit=1)
        self.assertEqual(self.parse_indexes(*pages), self.kim_indexes)

    def test_number_searches_all_rows(self):
        result = self.assert_call_succeeds("termux_sms_list", number="010-7777-1234")
        self.assertEqual(self.parse_indexes(result.payload), self.kim_indexes)

    def test_invalid_after_rejected(self):
        self.assert_call_fails("like 2026-03-14", "termux_sms_list", after="yesterday")

    def slow_down_history(self):
        """Make a call run out of time after its first or second batch."""
        self.restart_daemon("sully_mcp.CALL_TIMEOUT = 4\nsully_mcp.HISTORY_BATCH_SIZE = 1000")
        self.install_history(delay=1)

    def test_timeout_reports_position(self):
        self.slow_down_history()
        metadata = self.assert_call_succeeds("termux_sms_list", match="nobody").metadata
        self.assertFalse(metadata["eof"])
        self.assertRegex(metadata["stopped"], "2026-0[34]-.*next_offset")

    def test_search_continues_after_timeout(self):
        self.slow_down_history()
        pages = self.read_pages("termux_sms_list", match="kim")
        self.assertEqual(self.parse_indexes(*pages), self.kim_indexes)


class PhoneAccuracyTest(GatewayTestCase):
    grants = ("all",)
    has_termux_api = True

    def find_contacts(self, match):
        contacts = [{"name": "Kim", "number": "+82 10-7777-1234"}, {"name": "Lee", "number": "112"}]
        self.stub_termux_command("contact-list", reply=json.dumps(contacts))
        return self.call_termux_api("contact-list", match=match)

    def set_alarm(self, **arguments):
        """Return the current time and the ring time of the result."""
        metadata = self.assert_call_succeeds("termux_alarm", **arguments).metadata
        return [datetime.datetime.fromisoformat(metadata[key][4:]) for key in ("now", "rings")]

    def test_contact_found_by_any_spelling(self):
        for number in ("01077771234", "+821077771234", "0082 10 7777 1234", "7777-1234"):
            with self.subTest(number):
                self.assertEqual(json.loads(self.find_contacts(number).payload)["name"], "Kim")

    def test_different_number_not_found(self):
        self.assertEqual(self.find_contacts("01177771234").metadata["total"], 0)

    def test_contacts_mention_landline(self):
        self.assertIn("landline", self.find_contacts("kim").metadata["note"])

    def test_dialled_number_normalized(self):
        self.assertFalse(self.call_termux_api("telephony-call", "+44 (0)20 7946-0000").is_error)
        self.assertEqual(self.read_termux_calls("telephony-call")[0]["args"], ["+442079460000"])

    def test_alarm_reports_next_ring(self):
        for offset in (-2, 2):
            with self.subTest(offset):
                requested = datetime.datetime.now() + datetime.timedelta(hours=offset)
                now, ring_time = self.set_alarm(time=f"{requested:%H:%M}")
                self.assertAlmostEqual(
                    (ring_time - now).total_seconds(), offset % 24 * 3600, delta=120
                )

    def test_repeating_alarm_reports_weekday(self):
        now, ring_time = self.set_alarm(time="7:05", days=["sun"])
        self.assertEqual(f"{ring_time:%a %H:%M}", "Sun 07:05")
        self.assertTrue(now < ring_time <= now + datetime.timedelta(days=7))

    def test_timer_reports_ring(self):
        now, ring_time = self.set_alarm(minutes=90)
        self.assertEqual(ring_time - now, datetime.timedelta(minutes=90))

    def test_alarm_error_names_permission(self):
        self.write_script("am", "echo 'Error: Activity not started'")
        self.assert_call_fails("Display over other apps", "termux_alarm", minutes=1)

    def test_reports_name_alarm_permission(self):
        for action in ("doctor", "permissions"):
            with self.subTest(action):
                self.assertIn("Display over other apps", " ".join(self.call_admin(action)["notes"]))

    @skip_autostart
    def test_alarm_uses_android_user(self):
        self.env["TERMUX__USER_ID"] = "10"
        self.start_daemon()
        self.set_alarm(minutes=1)
        args = next(call["args"] for call in self.read_fake_calls() if call["command"] == "am")
        self.assertEqual(args[:3], ["start", "--user", "10"])

    def test_long_spoken_line_split(self):
        for text in ("word " * 1000, "字" * 5000, "🙂" * 2500):
            with self.subTest(text[:5]):
                self.assert_call_succeeds("termux_tts_speak", text=text)
                spoken = self.read_termux_calls("tts-speak")[-1]["stdin"]
                self.assertLess(max(len(x.encode("utf-16")) // 2 for x in spoken.split("\n")), 3900)
                self.assertEqual("".join(spoken.split()), "".join(text.split()))

    def test_bit_rate_unit_documented(self):
        self.assertIn("-b kbps", self.call_termux_api("microphone-record", help=True).payload)


class SendLimitTest(GatewayTestCase):
    grants = ("all",)
    has_termux_api = True

    def send_messages(self, count):
        for index in range(count):
            self.assert_call_succeeds("termux_sms_send", to=f"55501{index}", text="x")

    def assert_message_fails(self, error_pattern):
        self.assert_call_fails(error_pattern, "termux_sms_send", to="555", text="x", repeat=True)

    def age_markers(self, seconds):
        for path in (self.data_directory / "sent").iterdir():
            os.utime(path, (time.time() - seconds,) * 2)

    def test_concurrent_messages_limited(self):
        map_in_parallel(
            lambda n: self.call_tool("termux_sms_send", to="555", text=str(n)), range(14)
        )
        self.assertEqual(len(self.read_termux_calls("sms-send")), 10)

    def test_calls_limited(self):
        results = [self.call_termux_api("telephony-call", "5550100") for _ in range(11)]
        self.assertIn("10 calls in 10 minutes", results[-1].text)
        self.assertEqual(len(self.read_termux_calls("telephony-call")), 10)

    def test_limits_are_separate(self):
        self.send_messages(10)
        self.assertFalse(self.call_termux_api("telephony-call", "5550100").is_error)

    def test_limit_survives_restart(self):
        self.send_messages(10)
        self.restart_daemon()
        self.assert_message_fails("10 messages in 10 minutes")

    def test_error_reports_wait(self):
        self.send_messages(10)
        self.age_markers(400)
        self.assert_message_fails(r"Wait (200|19\d) s")

    def test_limit_expires(self):
        self.send_messages(10)
        self.age_markers(601)
        self.send_messages(1)

    def test_unsent_message_not_counted(self):
        self.stub_termux_command("sms-send", reply="Termux:API is not yet available")
        for _ in range(11):
            self.assert_message_fails("F-Droid")


class TermuxLifecycleTest(GatewayTestCase):
    autostart = False
    has_termux_api = True

    def list_lock_actions(self):
        return [x["command"].rpartition("-")[2] for x in self.read_fake_calls()]

    def test_wake_lock_acquired_asynchronously(self):
        self.stub_termux_command("wake-lock", delay=3)
        start_time = time.monotonic()
        self.start_daemon()
        self.assertLess(time.monotonic() - start_time, 2.5)
        wait_until(self.list_lock_actions)

    def test_wake_lock_released_once(self):
        self.start_daemon()
        wait_until(self.list_lock_actions)
        self.restart_daemon()
        wait_until(lambda: len(self.list_lock_actions()) == 2)
        self.call_admin("gateway.stop")
        self.run_cli("stop")
        self.assertEqual(self.list_lock_actions(), ["lock", "lock", "unlock"])

    def test_disabled_wake_lock_untouched(self):
        self.run_cli("setup")
        self.edit_config(wakeLock=False)
        self.start_daemon()
        self.run_cli("stop")
        self.assertEqual(self.list_lock_actions(), [])

    def test_failed_start_releases_lock(self):
        self.start_daemon()
        wait_until(lambda: self.list_lock_actions() and not self.list_child_pids())
        self.kill_daemon()
        with socket.create_server(("127.0.0.1", self.port)):
            self.run_cli("start", "--port", self.port, exit_code=1)
        self.assertEqual(self.list_lock_actions(), ["lock", "unlock"])

    def test_boot_script_starts_daemon(self):
        self.run_cli("setup", "--port", "0")
        bare = ["env", "-i", *(f"{x}={self.env[x]}" for x in ("HOME", "PREFIX", "PATH"))]
        for hint in ("python3", "sully-mcp"):
            with self.subTest(hint):
                process = self.run_program(
                    [*bare, "sh", PROJECT_DIRECTORY / "termux-boot"], cwd="/"
                )
                self.attach_daemon(log := (self.data_directory / "boot.log").read_text())
                self.assertEqual(process.stdout, "")
                self.assertEqual(self.list_lock_actions()[-1], "lock")
                self.assertIn(f"app: `{hint} ", log)
                self.run_cli("stop")
                self.run_program(["sh", PROJECT_DIRECTORY / "install-local.sh"])

    def test_missing_termux_api_explained(self):
        for path in [*self.bin_directory.glob("termux-*"), self.bin_directory / "am"]:
            path.unlink()
        self.start_daemon()
        self.assertEqual([x for x in self.list_tools() if x.startswith("termux")], [])
        self.assertIn("no phone tools", self.run_cli("doctor").stdout)
        self.assert_call_fails("pkg install termux-api", "termux_toast", text="x")

    def test_repeated_start_reacquires_lock(self):
        self.start_daemon()
        wait_until(self.list_lock_actions)
        self.start_daemon()
        self.assertEqual(self.list_lock_actions(), ["lock", "lock"])

    def create_preload_library(self):
        preload = self.temp_directory / "usr/lib/libtermux-exec-ld-preload.so"
        preload.parent.mkdir(parents=True)
        preload.touch()  # The dynamic loader warns about an empty library and continues.
        self.env.pop("LD_PRELOAD", None)
        return preload

    def test_boot_environment_matches_interactive(self):
        preload = self.create_preload_library()
        self.run_cli("admin", "profiles.upsert", '{"id":"env","command":"env"}')
        interactive_env = {
            "LD_PRELOAD": str(preload),
            "PATH": f"{self.bin_directory}:{self.home}/.local/bin",
        }
        for env in (interactive_env, {}):
            with self.subTest(env):
                self.attach_daemon(self.run_cli("start", "--port", "0", **env).stdout)
                lines = self.assert_call_succeeds("profile_env").payload.splitlines()
                self.assertLessEqual(
                    {f"{key}={value}" for key, value in interactive_env.items()}, {*lines}
                )
                self.run_cli("stop")

    def test_broken_preload_omitted(self):
        self.create_preload_library()
        self.run_cli("admin", "profiles.upsert", '{"id":"env","command":"env"}')
        self.write_script("true", "exit 1")
        self.start_daemon()
        self.assertNotIn("LD_PRELOAD=", self.assert_call_succeeds("profile_env").payload)

    def start_with_auto_restart(self):
        """Return the path of the script that the daemon scheduled."""
        self.stub_termux_command("job-scheduler", reply="Scheduling Job 1 - response 1")
        self.attach_daemon(self.run_cli("start", "--port", "0", "--auto-restart").stdout)
        args = self.read_termux_calls("job-scheduler")[0]["args"]
        self.assertNotIn("--network", args)
        return args[args.index("--script") + 1]

    def test_scheduler_ignores_running_daemon(self):
        self.run_program([self.start_with_auto_restart()])
        self.assertEqual(self.call_admin("status")["pid"], self.pid)

    def test_scheduler_restarts_killed_daemon(self):
        script = self.start_with_auto_restart()
        self.kill_daemon()
        self.assertIn("was killed", self.run_cli("status", exit_code=3).stderr)
        with subprocess.Popen([script], env=self.env, cwd="/") as job:
            self.addCleanup(job.kill)
            wait_until(
                lambda: f'"pid":{job.pid}' in (self.data_directory / "daemon.json").read_text()
            )
            for command in ("status", "logs"):
                self.assertIn("was killed", self.run_cli(command).stdout)
            self.run_cli("stop")

    def test_stop_cancels_scheduled_restart(self):
        script = self.start_with_auto_restart()
        self.run_cli("stop")
        self.assertIn("--cancel", self.read_termux_calls("job-scheduler")[-1]["args"])
        self.run_program([script])  # Simulates a job that runs despite the cancellation.
        self.assertNotIn("killed", self.run_cli("status", exit_code=3).stderr)

    def test_unresponsive_scheduler_reported(self):
        self.start_with_auto_restart()
        self.run_cli("stop")
        self.stub_termux_command("job-scheduler", reply="")
        self.assertIn("scheduler did not respond", self.run_cli("start").stderr)

    def test_auto_restart_disabled(self):
        script = self.start_with_auto_restart()
        self.attach_daemon(self.run_cli("start", "--no-auto-restart").stdout)
        self.assertFalse(self.read_config().get("autoRestart"))
        self.assertFalse(os.path.exists(script))

    def test_doctor_suggests_auto_restart(self):
        self.start_daemon()
        self.kill_daemon()
        self.stub_termux_command("battery-status", reply="{}")
        self.assertRegex(self.run_cli("doctor").stdout, "was killed.*start --auto-restart")

    def test_lock_released_without_data(self):
        self.start_daemon()
        wait_until(lambda: self.list_lock_actions() and not self.list_child_pids())
        shutil.rmtree(self.data_directory)
        self.run_cli("stop")
        self.assertEqual(self.list_lock_actions(), ["lock", "unlock"])


class FaultInjectionTest(GatewayTestCase):
    grants = ("shell",)
    patch = "sully_mcp.HEALTH_TIMEOUT = 1"

    # While ~/failing-call holds N, the Nth call of Thread.start fails.
    FAILING_THREAD_START = """
sully_mcp.MAX_BACKOFF = 0
call_counts = {}
counts_lock = threading.Lock()
def start_thread(thread, start=threading.Thread.start):
    try:
        with open(os.path.expanduser("~/failing-call")) as file:
            failing_call = int(file.read() or 0)
    except FileNotFoundError:
        failing_call = 0
    with counts_lock:
        call_counts[failing_call] = call_counts.get(failing_call, 0) + 1
        if call_counts[failing_call] == failing_call:
            raise RuntimeError("can't start new thread")
    start(thread)
threading.Thread.start = start_thread
"""
    FAULTY_FIRST_START = """
class FaultyOnce(subprocess.Popen):
    def __new__(cls, *args, **options):
        subprocess.Popen = cls.__base__
        raise ZeroDivisionError
subprocess.Popen = FaultyOnce
"""
    FULL_DISK = "os.statvfs = lambda path: os.statvfs_result([4096] * 2 + [0] * 8)"

    def send_with_thread_failure(self, failing_call, *request, **options):
        """Send a request while call number `failing_call` of Thread.start raises RuntimeError."""
        connections = [self.open_connection() for _ in range(12)]
        for connection in connections:  # Each occupies a thread, so that none is left to reuse.
            self.send_request(*build_stateless_request("server/discover"), connection=connection)
        (self.home / "failing-call").write_text(str(failing_call))
        response = self.send_request(*request, connection=connections[0], **options)
        (self.home / "failing-call").unlink()
        return response.json

    def test_stop_without_data_directory(self):
        for command in (["stop"], ["uninstall", "--yes"]):
            with self.subTest(command):
                self.start_daemon()
                shutil.rmtree(self.data_directory)
                self.run_cli(*command)
                self.assertRaises(ConnectionRefusedError, self.send_raw, b"")

    @skip_autostart
    def test_upstream_survives_internal_error(self):
        self.start_daemon(self.FAULTY_FIRST_START)
        self.add_upstream("up")
        self.assertIn("internal error", self.get_upstream_status("up")["error"])
        self.assert_call_succeeds("up__do")

    @skip_autostart
    def test_thread_failure_leaves_no_job(self):
        self.start_daemon(self.FAILING_THREAD_START)
        outcomes = set()
        for failing_call in range(1, 7):
            with self.subTest(failing_call):
                response = self.send_with_thread_failure(
                    failing_call, *build_tool_request("shell_exec", command="sleep 100", wait=0)
                )
                result = ToolResult(response["result"])
                outcomes.add(result.is_error)
                if result.is_error:
                    self.assertRegex(result.text, "^Error: .*no more threads")
                else:
                    self.assert_call_succeeds("job_cancel", job=result.metadata["job"])
                self.assertEqual(
                    (self.call_admin("status")["runningJobs"], self.list_child_pids()), (0, [])
                )
                self.assert_call_succeeds("shell_exec", command="true")
        self.assertEqual(outcomes, {True, False})

    @skip_autostart
    def test_upstream_survives_thread_failure(self):
        self.start_daemon(self.FAILING_THREAD_START)
        outcomes = set()
        for failing_call in range(1, 9):
            with self.subTest(failing_call):
                name = f"up{failing_call}"
                self.add_upstream(name)
                response = self.send_with_thread_failure(
                    failing_call, *build_tool_request(f"{name}__do")
                )
                outcomes.add("error" in response or ToolResult(response["result"]).is_error)
                self.assert_call_succeeds(f"{name}__do")
                self.call_admin("upstreams.remove", id=name)
                wait_until(lambda: not self.list_child_pids())
        self.assertEqual(outcomes, {True, False})

    @skip_autostart
    def test_thread_failure_marks_upstream(self):
        self.start_daemon(self.FAILING_THREAD_START)
        states = set()
        for failing_call in range(1, 5):
            self.add_upstream("up", env={"ITERATION": str(failing_call)})
            response = self.send_with_thread_failure(
                failing_call, {"action": "upstreams.list"}, path="/admin/v1"
            )
            states.update(row["state"] for row in response.get("result", {}).get("upstreams", []))
        self.assertIn("failed", states)

    def test_suspension_causes_no_timeout(self):
        self.add_upstream("up", timeout=2)
        self.assert_call_succeeds("up__do")
        job = self.start_job("echo up; sleep 1", timeout=2)
        call = self.run_in_background(self.call_tool, "up__do", sleep=1)
        wait_until(lambda: len(self.read_upstream_messages("up", "tools/call")) == 2)
        os.kill(self.pid, signal.SIGSTOP)
        for command in ("status", "doctor"):
            self.assertIn("frozen", self.run_cli(command, exit_code=1).stderr)
        time.sleep(0.5)
        os.kill(self.pid, signal.SIGCONT)
        self.assertFalse(call.result(10).is_error)
        self.assertEqual(
            self.assert_call_succeeds("job_output", job=job, wait=5).metadata["state"], "exited"
        )

    def test_slow_reader_releases_slot(self):
        self.edit_config(concurrency=1)
        self.restart_daemon()
        self.add_upstream("up", timeout=2)
        params = {"name": "up__do", "arguments": {"flood": True}}
        self.open_stream(*build_stateless_request("tools/call", params, progressToken=1))
        self.assert_call_succeeds("up__do")

    @skip_autostart
    def test_stop_removes_staging_file(self):
        self.start_daemon("sully_mcp.BLOCK_SIZE = 1")
        self.write_file("large", bytes(50 * MIB))
        for end in (lambda: None, self.kill_daemon):
            self.start_daemon()
            self.run_in_background(self.call_tool, "fs_copy", source="large", destination="copy")
            wait_until(lambda: list(self.root.glob(".sully*")))
            end()
            self.run_cli("stop")
            self.assertEqual(self.list_names(), ["large"])

    def test_uninstall_keeps_working_directory(self):
        (self.data_directory / "work/notes.db").write_text("an upstream's")
        self.assertIn("work is kept", self.run_cli("uninstall", "--yes").stdout)
        self.assertEqual([x.name for x in self.data_directory.rglob("*")], ["work", "notes.db"])

    def test_full_disk_releases_reserve(self):
        reserve = self.data_directory / "reserve"
        self.assertEqual(reserve.stat().st_size, MIB)
        self.restart_daemon(self.FULL_DISK)
        self.write_file("a")
        for name, rescue in {
            "delete": lambda: self.assert_call_succeeds("fs_delete", path="a"),
            "shell": lambda: self.assert_call_succeeds("shell_exec", command="true"),
            "deny": lambda: self.run_cli("deny", "shell"),
        }.items():
            with self.subTest(name):
                before = reserve.stat().st_size
                rescue()
                self.assertEqual(before - reserve.stat().st_size, 64 * 1024)

    @skip_autostart
    def test_doctor_reports_full_disk(self):
        self.start_daemon(self.FULL_DISK)
        self.assertRegex(
            self.run_cli("doctor", exit_code=1).stdout, r"^.fault. The disk of .* is full"
        )


# ==== Upstreams ===================================================================================


class UpstreamTest(GatewayTestCase):
    patch = "sully_mcp.LISTING_TIMEOUT = 3\nsully_mcp.VERSION_PROBE_TIMEOUT = 1"

    def test_calls_share_one_process(self):
        self.add_upstream("up")
        self.assertEqual(self.list_child_pids(), [])
        results = map_in_parallel(
            lambda n: self.assert_call_succeeds("up__do", n=n, sleep=n % 3 / 20).metadata, range(24)
        )
        self.assertEqual([x["arguments"]["n"] for x in results], list(range(24)))
        self.assertEqual({x["pid"] for x in results}, set(self.list_child_pids()))
        self.assertEqual(
            [x["cwd"] for x in self.read_upstream_messages("up", "started")],
            [f"{self.data_directory}/work"],
        )

    def test_idle_process_terminated(self):
        self.add_upstream("up")
        self.call_admin("upstreams.update", id="up", idleTimeout=1)
        self.assert_call_succeeds("up__do")
        wait_until(lambda: not self.list_child_pids())
        self.assertEqual(self.list_exposed_tools(), ["up__do", "up__adds"])
        self.assertEqual(self.get_upstream_status("up")["state"], "idle")

    def test_update_null_removes_field(self):
        self.add_upstream("up", idleTimeout=1)
        self.call_admin("upstreams.update", id="up", idleTimeout=None)
        self.assertNotIn("idleTimeout", self.read_config()["upstreams"]["up"])

    def test_daemon_exit_terminates_process(self):
        self.add_upstream("up")
        for end in (lambda: self.run_cli("restart"), self.kill_daemon):
            with self.subTest(end):
                pid = self.assert_call_succeeds("up__do").metadata["pid"]
                end()
                self.start_daemon()
                self.assertFalse(is_alive(pid))

    def test_removal_reaps_process(self):
        self.add_upstream("up")
        pid = self.assert_call_succeeds("up__do").metadata["pid"]
        self.call_admin("upstreams.remove", id="up")
        wait_until(lambda: not Path(f"/proc/{pid}").exists())

    def test_allowlist_enforced_per_call(self):
        self.add_upstream("up")
        steps = [
            ({}, ["do", "adds"]),
            ({"allowedTools": ["wipe"]}, ["wipe"]),
            ({"allowedTools": "*"}, ["do", "adds", "wipe"]),
            ({"readOnly": True}, ["do"]),
            ({"enabled": False}, []),
        ]
        for change, expected in steps:
            with self.subTest(change):
                self.call_admin("upstreams.update", id="up", **change)
                for name in ("do", "adds", "wipe"):
                    reply = self.send_request(
                        *build_stateless_request("tools/call", {"name": f"up__{name}"})
                    ).json
                    self.assertEqual("result" in reply, name in expected, (change, name))
                self.assertEqual(self.list_exposed_tools(), [f"up__{x}" for x in expected])
        self.assertEqual(
            self.read_config()["upstreams"]["up"]["allowedTools"], ["do", "adds", "wipe"]
        )
        self.assertEqual(len(self.read_upstream_messages("up", "tools/call")), 7)

    def add_colliding_upstreams(self):
        self.add_upstream("one", "edge_cases", "endless_cursor", prefix="")
        self.add_upstream("two", prefix="")

    def test_exposed_names_unique(self):
        self.add_colliding_upstreams()
        names = self.list_exposed_tools()
        self.assertEqual(len(set(names)), 16)
        self.assertEqual([x for x in names if not re.fullmatch(r"[a-zA-Z][\w-]{0,51}", x)], [])
        reached = {
            (x.metadata["pid"], x.metadata["name"]) for x in map(self.assert_call_succeeds, names)
        }
        self.assertEqual(len(reached), 16)
        self.assertEqual(self.assert_call_succeeds("echo_safe", text="ours").text, "ours")

    def test_invalid_tools_excluded(self):
        self.add_colliding_upstreams()
        self.assertEqual(
            set(self.get_upstream_status("one")["heldBack"]),
            {"wipe", "broken", "bad_mirror", "bad_property"},
        )

    def test_exposed_names_survive_restart(self):
        self.add_colliding_upstreams()
        names = self.list_exposed_tools()
        self.restart_daemon()
        self.assertEqual(self.list_exposed_tools(), names)

    def test_invalid_tool_fields_dropped(self):
        self.add_colliding_upstreams()
        self.assertEqual(set(self.list_tools()["nulls"]), {"name", "inputSchema", "annotations"})

    def test_first_upstream_keeps_name(self):
        self.add_upstream("late", prefix="", enabled=False)
        self.add_upstream("early", prefix="")
        pid = self.assert_call_succeeds("do").metadata["pid"]
        self.call_admin("upstreams.update", id="late", enabled=True)
        self.assertEqual(len(self.list_exposed_tools()), 4)
        self.assertEqual(self.assert_call_succeeds("do").metadata["pid"], pid)
        self.restart_daemon()
        self.assert_call_succeeds("do")
        self.assertEqual(self.read_upstream_messages("late", "tools/call"), [])

    def test_broken_upstreams_isolated(self):
        self.add_upstream("good")
        self.add_upstream("hung", "unresponsive")
        self.add_upstream("broken", "crash", env={"KEY": "planted-secret"})
        self.add_upstream("absent", command="no-such-program")
        self.assertEqual(self.list_exposed_tools(), ["good__do", "good__adds"])
        start_time = time.monotonic()
        for _ in range(5):
            self.list_tools()
        self.assertLess(time.monotonic() - start_time, 1.5)
        self.assertEqual(len(self.read_upstream_messages("good", "tools/list")), 3)
        self.assertLessEqual(len(self.read_upstream_messages("broken", "started")), 6)

    def test_start_failure_reported(self):
        self.add_upstream("broken", "crash", env={"KEY": "planted-secret"})
        self.add_upstream("absent", command="no-such-program")
        self.assertIn("not found", self.get_upstream_status("absent")["error"])
        wait_until(lambda: "cannot log in with ***" in self.get_upstream_status("broken")["stderr"])
        self.assertRegex(self.run_cli("doctor", exit_code=1).stdout, "Upstream absent: .*not found")

    def test_busy_upstream_blocks_nothing(self):
        self.add_upstream("good")
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            slow = [pool.submit(self.assert_call_succeeds, "good__do", sleep=1.5) for _ in range(4)]
            wait_until(lambda: len(self.read_upstream_messages("good", "tools/call")) == 4)
            self.assert_call_succeeds("fs_list")
            self.assertFalse(any(x.done() for x in slow))

    def test_protocol_version_probe(self):
        for quirk in ("stateless", "ignore_probe", "exit_on_probe"):
            with self.subTest(quirk):
                self.add_upstream(quirk, quirk)
                self.assertEqual(
                    "_meta" in self.assert_call_succeeds(f"{quirk}__do").metadata,
                    quirk == "stateless",
                )
        self.assertEqual(
            len(self.read_upstream_messages("ignore_probe", "notifications/initialized")), 1
        )

    def test_invalid_reply_fails_one_call(self):
        self.add_upstream("up")
        pid = self.assert_call_succeeds("up__do", stderr=MIB).metadata["pid"]
        before = self.read_process_status("VmHWM")
        self.assert_call_fails("4 MiB", "up__do", size=60 * MIB)
        self.assertLess(self.read_process_status("VmHWM") - before, 20_000)
        self.assert_call_fails("not valid JSON", "up__do", invalid_json=True)
        for reply in ({}, {"result": 5}, {"result": {}}, {"result": {"resultType": "task"}}):
            with self.subTest(reply):
                self.assert_call_fails("malformed", "up__do", reply=reply)
        self.assertEqual(self.assert_call_succeeds("up__do").metadata["pid"], pid)

    def test_large_reply_accepted(self):
        self.add_upstream("up")
        self.assertEqual(len(self.assert_call_succeeds("up__do", size=3 * MIB).text), 3 * MIB)

    def test_call_never_resent(self):
        self.add_upstream("up", timeout=1)
        self.assert_call_fails("outcome is unknown.*`timeout` is 1 s", "up__do", sleep=5)
        self.assert_call_fails("code 3.*outcome is unknown", "up__do", exit=3)
        unusual = {
            "name": "up__do",
            "arguments": {"reply": {"error": {"code": -32020, "message": "x"}}},
        }
        self.assertEqual(
            self.send_request(*build_stateless_request("tools/call", unusual)).json["error"][
                "code"
            ],
            -32603,
        )
        self.assertEqual(len(self.read_upstream_messages("up", "tools/call")), 3)

    def test_timeout_sends_cancellation(self):
        self.add_upstream("up", timeout=1)
        self.assert_call_fails("outcome is unknown", "up__do", sleep=5)
        [call] = self.read_upstream_messages("up", "tools/call")
        [cancellation] = wait_until(
            lambda: self.read_upstream_messages("up", "notifications/cancelled")
        )
        self.assertEqual(cancellation["params"], {"requestId": call["id"]})

    def test_client_cancellation_forwarded(self):
        self.add_upstream("up", timeout=30)
        session = self.open_session()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(
                self.send_rpc, session, "tools/call", {"name": "up__do", "arguments": {"sleep": 20}}
            )
            wait_until(lambda: self.read_upstream_messages("up", "tools/call"))
            self.send_rpc(session, "notifications/cancelled", {"requestId": 1}, None)
            cancellations = wait_until(
                lambda: self.read_upstream_messages("up", "notifications/cancelled")
            )
        self.assertEqual(len(cancellations), 1)

    def test_restart_uses_backoff(self):
        self.add_upstream("up")
        self.assert_call_fails("exited", "up__do", exit=1)
        self.assert_call_fails("exited", "up__do", exit=1)
        wait_until(lambda: self.get_upstream_status("up")["state"] == "failed")
        self.assert_call_fails("not available", "up__do")
        self.assertEqual(len(self.read_upstream_messages("up", "started")), 2)
        wait_until(lambda: not self.call_tool("up__do").is_error)

    def test_upstream_requests_get_responses(self):
        self.add_upstream("up")
        for method in ("ping", "sampling/createMessage"):
            self.assert_call_succeeds("up__do", request_method=method)
        results = wait_until(lambda: len(x := self.read_upstream_messages("up", None)) == 2 and x)
        self.assertEqual(results[0]["result"], {})
        self.assertEqual(results[1]["error"]["code"], -32601)

    def test_list_change_refreshes_tools(self):
        self.add_upstream("up")
        self.assert_call_succeeds("up__do", add_tool="grown")
        wait_until(lambda: "up__grown" in self.list_exposed_tools())

    def test_fragmented_reply_reassembled(self):
        self.add_upstream("up", "quiet")
        reply = '{"jsonrpc":"2.0","id":ID,"result":{"content":[{"type":"text","text":"whole"}]}}\n'
        ping = '{"jsonrpc":"2.0","id":"p","method":"ping"}\n'
        cuts = [
            [reply[:30], reply[30:-1], reply[-1:]],
            [f"a log line\n{ping}{reply}"],
            [reply + ping[:9], ping[9:]],  # The second chunk arrives after the call has returned.
            [reply, ping],
            [reply.replace("{", '{"unusual":"first",', 1)],
        ]
        pings = 0
        for pause, chunks in itertools.product((0, 0.03), cuts):
            with self.subTest(pause=pause, chunks=chunks):
                self.assertEqual(
                    self.assert_call_succeeds("up__do", chunks=chunks, pause=pause).text, "whole"
                )
                pings += "".join(chunks).count(ping)
                wait_until(
                    lambda pings=pings: len(self.read_upstream_messages("up", None)) == pings
                )

    def test_self_as_upstream_rejected(self):
        own_entry = json.loads(self.run_cli("pair", "--client", "stdio").stdout)
        self.call_admin("upstreams.import", **own_entry)
        self.assertEqual(self.list_exposed_tools(), [])
        wait_until(lambda: "on itself" in self.get_upstream_status("sully")["stderr"])

    def test_progress_forwarded(self):
        self.add_upstream("up")
        params = {"name": "up__do", "arguments": {"steps": 3}}
        events = self.send_request(
            *build_stateless_request("tools/call", params, progressToken="mine")
        ).events
        self.assertEqual(
            [x["params"] for x in events[:-1]],
            [{"progressToken": "mine", "progress": n} for n in range(3)],
        )

    def test_progress_needs_token(self):
        self.add_upstream("up")
        params = {"name": "up__do", "arguments": {"steps": 3}}
        self.assertEqual(
            self.send_request(*build_stateless_request("tools/call", params)).headers[
                "Content-Type"
            ],
            "application/json",
        )

    def test_result_adapted_to_version(self):
        self.add_upstream("up", "stateless")
        link = {"type": "resource_link", "uri": "file:///a", "name": "a", "new": [1]}
        result = {"content": [link], "structuredContent": [1], "resultType": "complete"}
        params = {"name": "up__do", "arguments": {"reply": {"result": result}}}
        passed = self.send_request(*build_stateless_request("tools/call", params)).json["result"]
        self.assertEqual(passed, result | {"_meta": passed["_meta"]})
        self.assertEqual(
            self.send_rpc(self.open_session(), "tools/call", params).json["result"],
            {"content": [link]},
        )
        oldest = self.send_rpc(self.open_session("2025-03-26"), "tools/call", params).json["result"]
        self.assertEqual(json.loads(oldest["content"][0]["text"]), link)

    def test_upstream_error_forwarded(self):
        self.add_upstream("up", "stateless")
        reply = self.send_request(
            *build_tool_request("up__do", reply={"error": {"code": -32601, "message": "theirs"}})
        )
        self.assertEqual(reply.status, 200)
        self.assertEqual(reply.json["error"]["message"], "theirs")

    def test_input_request_needs_stateless_client(self):
        self.add_upstream("new", "stateless")
        request_fields = {"resultType": "input_required", "requestState": "s1"}
        params = {"name": "new__do", "arguments": {"reply": {"result": request_fields}}}
        self.assertEqual(
            self.send_request(*build_stateless_request("tools/call", params)).json["result"][
                "requestState"
            ],
            "s1",
        )
        self.assertIn(
            STATELESS_VERSION,
            ToolResult(
                self.send_rpc(self.open_session(), "tools/call", params).json["result"]
            ).text,
        )

    def test_input_response_forwarded(self):
        self.add_upstream("new", "stateless")
        again = {"name": "new__do", "requestState": "s1", "inputResponses": {"a": {}}}
        capabilities_meta = {
            META_PREFIX + "clientCapabilities": {"elicitation": {}, "extensions": {}}
        }
        observed = ToolResult(
            self.send_request(
                *build_stateless_request("tools/call", again, **capabilities_meta)
            ).json["result"]
        ).metadata
        self.assertEqual(observed["requestState"], "s1")
        self.assertEqual(observed["inputResponses"], {"a": {}})
        self.assertEqual(observed["_meta"][META_PREFIX + "clientCapabilities"], {"elicitation": {}})

    def test_input_response_needs_stateless_upstream(self):
        self.add_upstream("old")
        again = {"requestState": "s1", "inputResponses": {"a": {}}}
        self.assertTrue(
            self.send_request(
                *build_stateless_request("tools/call", again | {"name": "old__do"})
            ).json["result"]["isError"]
        )

    def test_parameter_headers_validated(self):
        self.add_upstream("up", "edge_cases")
        message, headers = build_stateless_request(
            "tools/call", {"name": "up__mirror", "arguments": {"region": "안녕"}}
        )
        for value, status in ((None, 400), ("other", 400), ("=?base64?7JWI64WV?=", 200)):
            with self.subTest(value):
                self.assertEqual(
                    self.send_request(message, headers | {"Mcp-Param-Region": value}).status, status
                )

    def test_import_accepts_editor_formats(self):
        text = """// saved by an editor
        {"inputs": [], "servers": {
          "My Server": {"command": "npx", "args": ["a//b", "c,]"], "env": {"N": 1}, "trust": true},
          /* Gemini */
          "날씨": {"httpUrl": "https://mcp.example/x", "timeout": 30000, "disabled": true,},
        }}"""
        for codec in ("utf-8-sig", "utf-16"):
            (self.home / "mcp.json").write_bytes(text.replace("\n", "\r\n").encode(codec))
            self.run_cli("admin", "upstreams.import", "@mcp.json")
            self.call_admin("upstreams.update", id="my-server", readOnly=True)
        first, second = self.read_config()["upstreams"].values()
        self.assertEqual(
            first, {"command": "npx", "args": ["a//b", "c,]"], "env": {"N": "1"}, "readOnly": True}
        )
        self.assertEqual(second, {"url": "https://mcp.example/x", "timeout": 30, "enabled": False})

    def test_invalid_import_changes_nothing(self):
        bad = {
            "legacy SSE": {"type": "sse", "url": "https://mcp.example/sse"},
            "placeholder": {"command": "x", "env": {"K": "${input:key}"}},
            "itself": {"command": "x", "args": ["$KEY2"]},
            "excludeTools": {"command": "x", "excludeTools": ["rm"]},
            "127.0.0.1": {"url": "http://localhost.example:3000/mcp"},
            "our own": {"url": f"http://127.0.0.1:{self.port}/mcp"},
            "command or url": {},
        }
        error = self.assert_admin_fails(
            "Nothing", "upstreams.import", mcpServers={"good": {"command": "x"}} | bad
        )
        for name in bad:
            with self.subTest(name):
                self.assertRegex(error["message"], f"'{name}': [^']*{name}")
        self.assertEqual(self.read_config()["upstreams"], {})

    def test_cached_list_starts_nothing(self):
        self.add_upstream("up")
        self.assertEqual(self.list_exposed_tools(), ["up__do", "up__adds"])
        wait_until(lambda: not self.list_child_pids())
        self.restart_daemon()
        self.call_admin("upstreams.update", id="up", allowedTools=["up__do", "wipe"])
        self.assertEqual(self.list_exposed_tools(), ["up__do", "up__wipe"])
        self.assertEqual(len(self.read_upstream_messages("up", "started")), 1)

    def test_call_refreshes_cached_list(self):
        self.add_upstream("up", allowedTools=["do", "wipe"])
        self.assertEqual(self.list_exposed_tools(), ["up__do", "up__wipe"])
        wait_until(lambda: not self.list_child_pids())
        only_wipe = [{"name": "wipe", "inputSchema": {"type": "object"}}]
        (self.temp_directory / "up.log.tools").write_text(json.dumps(only_wipe))
        self.assert_call_fails("no longer exposed", "up__do")
        self.assertEqual(self.list_exposed_tools(), ["up__wipe"])

    def test_new_command_invalidates_cache(self):
        self.add_upstream("up")
        self.assertEqual(self.list_exposed_tools(), ["up__do", "up__adds"])
        self.call_admin("upstreams.update", id="up", command="no-such-program")
        self.assertEqual(self.list_exposed_tools(), [])

    @skip_autostart
    def test_concurrent_starts_limited(self):
        self.start_daemon("sully_mcp.MAX_STARTING_CHILDREN = 3\nsully_mcp.LISTING_TIMEOUT = 0")
        for name in ("hung1", "hung2"):
            self.add_upstream(name, "unresponsive")
        for index in range(6):
            self.add_upstream(f"up{index}")
        child_counts = []

        def are_all_listed():
            child_counts.append(len(self.list_child_pids()))
            return len(self.list_exposed_tools()) == 12

        wait_until(are_all_listed, 30)
        self.assertLessEqual(max(child_counts), 3)

    @skip_autostart
    def test_startup_may_exceed_timeout(self):
        self.start_daemon("sully_mcp.VERSION_PROBE_TIMEOUT = 0.1")
        self.add_upstream("slow", "slow", env={"DELAY": "2"}, timeout=1)
        self.assertEqual(self.list_exposed_tools(), ["slow__do", "slow__adds"])

    @skip_autostart
    def test_listing_retries_limited(self):
        self.start_daemon("sully_mcp.VERSION_PROBE_TIMEOUT = 0.1\nsully_mcp.MAX_BACKOFF = 0")
        self.add_upstream("broken", "crash")
        for _ in range(8):
            self.assertEqual(self.list_exposed_tools(), [])
        # Each of the 3 attempts starts the process with the version probe and then without it.
        self.assertEqual(len(self.read_upstream_messages("broken", "started")), 2 * 3)

    def test_import_reports_each_server(self):
        with socket.create_server(("127.0.0.1", 0)) as closed:
            port = closed.getsockname()[1]
        servers = {
            "up": self.build_upstream_entry("up"),
            "hung": self.build_upstream_entry("hung", "unresponsive"),
            "web": {"url": f"http://localhost:{port}/mcp", "disabled": True},
        }
        result = self.call_admin("upstreams.import", mcpServers=servers)
        up = result["servers"][0]
        self.assertEqual([x["state"] for x in result["servers"]], ["ready", "starting", "disabled"])
        self.assertEqual((up["tools"], list(up["heldBack"])), (["up__do", "up__adds"], ["wipe"]))
        self.assertRegex(str(result["notes"]), "not confined to the roots.*saved as 127.0.0.1")
        self.assertEqual(
            self.read_config()["upstreams"]["web"]["url"], f"http://127.0.0.1:{port}/mcp"
        )
        self.run_cli(*shlex.split(up["toAllowTheRest"])[1:])
        self.assertIn("up__wipe", self.list_exposed_tools())

    def test_invalid_update_rejected(self):
        self.add_upstream("up")
        self.call_admin(
            "upstreams.import", servers={"web": {"url": "https://a.example", "disabled": True}}
        )
        self.assert_admin_fails(
            "127.0.0.1", "upstreams.update", id="web", url="http://localhost:9/"
        )
        self.assert_admin_fails("placeholder", "upstreams.update", id="up", env={"K": "${key}"})

    def call_method(self, method, **params):
        """Return the result of a stateless request, or else its error."""
        response = self.send_request(*build_stateless_request(method, params)).json
        return response.get("result") or response["error"]

    def add_resource_upstreams(self):
        """Add `one` and `two` with `resources` enabled, and `off` without, and list them."""
        self.add_upstream("off", "all_capabilities")
        for name in ("one", "two"):
            self.add_upstream(name, "all_capabilities", resources=True)
        self.list_tools()

    def test_upstream_instructions_included(self):
        self.add_upstream("off", "all_capabilities")
        self.list_tools()
        self.assertIn("Be kind to off.", self.call_method("server/discover")["instructions"])

    def test_resources_disabled_by_default(self):
        self.add_upstream("off", "all_capabilities")
        self.list_tools()
        self.assertEqual(self.call_method("resources/read", uri="off://a")["code"], -32601)

    def test_resource_lists_merged(self):
        self.add_resource_upstreams()
        prompts = self.call_method("prompts/list")["prompts"]
        self.assertEqual(prompts, [{"name": "one__greet"}, {"name": "two__greet"}])
        resources = self.call_method("resources/list")["resources"]
        self.assertEqual([entry["uri"] for entry in resources], ["one://a", "two://a"])
        self.assertEqual(len(self.call_method("resources/templates/list")["resourceTemplates"]), 2)

    def test_prompt_routed_by_name(self):
        self.add_resource_upstreams()
        messages = self.call_method("prompts/get", name="two__greet", arguments={"a": "b"})[
            "messages"
        ]
        self.assertEqual(messages, [{"from": "two", "name": "greet", "arguments": {"a": "b"}}])
        self.assertRegex(self.run_cli("logs").stdout, "prompts/get ok.*two__greet")

    def test_resource_routed_by_uri(self):
        self.add_resource_upstreams()
        link = {"type": "resource_link", "uri": "unlisted://x", "name": "x"}
        self.assert_call_succeeds(
            "two__do", reply={"result": {"content": [{"type": "text", "text": ""}, link]}}
        )
        for uri in ("two://a", "notes://two/7", "unlisted://x"):
            with self.subTest(uri):
                contents = self.call_method("resources/read", uri=uri)["contents"]
                self.assertEqual(contents[0]["from"], "two")
        self.assertRegex(self.run_cli("logs").stdout, "read ok.*two://a")

    def test_completion_routed_by_prompt(self):
        self.add_resource_upstreams()
        reference = {"type": "ref/prompt", "name": "one__greet"}
        completion = self.call_method("completion/complete", ref=reference)["completion"]
        self.assertEqual(completion["values"][0]["ref"]["name"], "greet")

    def test_disabled_resources_not_routed(self):
        self.add_resource_upstreams()
        self.assertEqual(self.call_method("prompts/get", name="off__greet")["code"], -32602)
        self.assertEqual(self.call_method("resources/read", uri="off://a")["code"], -32602)
        response = self.send_rpc(self.open_session(), "resources/read", {"uri": "off://a"})
        self.assertEqual(response.json["error"]["code"], -32002)
        self.assertEqual(self.read_upstream_messages("off", "resources/list"), [])

    def test_unusual_schemas_normalized(self):
        self.add_upstream("12306-mcp", "edge_cases")
        tools = {
            re.sub("mcp_12306-mcp__|_[0-9a-f]{8}$", "", k): x for k, x in self.list_tools().items()
        }
        self.assertNotIn("icons", tools["icons"])
        self.assertEqual(tools["anything"]["inputSchema"]["properties"], {"v": {}})
        either = {"anyOf": [{"const": "a"}, {"const": "b"}]}
        merged = {"k": either, "a": {"type": "string"}, "b": {"type": "string"}}
        self.assertEqual(tools["union"]["inputSchema"], {"type": "object", "properties": merged})

    def test_upstream_arguments_coerced(self):
        self.add_upstream("up", "edge_cases")
        counted = self.assert_call_succeeds("up__count", n="50", m="", other="50").metadata[
            "arguments"
        ]
        self.assertEqual(counted, {"n": 50, "other": "50"})

    def test_empty_prefix_cannot_shadow(self):
        save = {"inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
        for name, tool in (("bare", "notes__save"), ("notes", "save")):
            (self.temp_directory / f"{name}.log.tools").write_text(
                json.dumps([save | {"name": tool}])
            )
        self.add_upstream("bare", prefix="")
        self.add_upstream("notes")
        for _ in range(2):
            self.assertEqual(len(self.list_exposed_tools()), 2)
            self.assertEqual(self.assert_call_succeeds("notes__save").metadata["name"], "save")
            self.restart_daemon()

    def test_invalid_prompts_keep_tools(self):
        self.add_upstream("up", "all_capabilities", "invalid_prompts", resources=True)
        self.assert_call_succeeds("up__do")

    def test_stdout_noise_ignored(self):
        self.add_upstream("up")
        for noise in ("working... ", '{"level":30}', 'got {"id": 7} ', '{"id":ID,"msg":"x"}\n'):
            with self.subTest(noise):
                self.assert_call_succeeds("up__do", noise=noise)

    def test_structured_result_gets_text(self):
        self.add_upstream("up")
        only_structure = {"result": {"structuredContent": {"a": 1}}}
        self.assertEqual(self.assert_call_succeeds("up__do", reply=only_structure).text, '{"a":1}')

    def test_tools_capability_optional(self):
        self.add_upstream("up", "no_tools")
        self.assertEqual(self.get_upstream_status("up")["error"], "")
        self.assertEqual(self.read_upstream_messages("up", "tools/list"), [])

    def create_stale_cache(self, new_tool_name):
        """Import `up`, then replace its tools with one named `new_tool_name`, and restart."""
        self.call_admin("upstreams.import", servers={"up": self.build_upstream_entry("up")})
        annotations = {"readOnlyHint": True, "idempotentHint": "yes"}
        tool = {"name": new_tool_name, "annotations": annotations}
        (self.temp_directory / "up.log.tools").write_text(json.dumps([tool]))
        self.restart_daemon()

    def test_import_refreshes_cache(self):
        self.create_stale_cache("imported")
        result = self.call_admin(
            "upstreams.import", servers={"up": self.build_upstream_entry("up")}
        )
        self.assertEqual(result["servers"][0]["tools"], ["up__imported"])

    def test_unknown_tool_refreshes_cache(self):
        self.create_stale_cache("called")
        self.assert_call_succeeds("up__called")

    def test_allowlist_update_refreshes_cache(self):
        self.create_stale_cache("allowed")
        result = self.call_admin("upstreams.update", id="up", allowedTools=["allowed", "typo"])
        self.assertEqual(
            (self.list_exposed_tools(), result["unknownTools"]), (["up__allowed"], ["typo"])
        )


class ForeignConfigTest(GatewayTestCase):
    def import_entry(self, name="up", **fields):
        """Import an inactive server, and return the saved upstreams."""
        self.call_admin("upstreams.import", mcpServers={name: {"isActive": False, **fields}})
        return self.read_config()["upstreams"]

    def test_distinct_names_get_distinct_ids(self):
        names = ["天气 MCP", "地图 MCP", "mcp", "a.b", "a/b", "x" * 40 + "1", "x" * 40 + "2"]
        for name in names:
            upstreams = self.import_entry(name, command="x")
        self.assertEqual(len(upstreams), len(names))

    def test_id_is_stable(self):
        first = self.import_entry("天气 MCP", command="x")
        self.assertEqual(list(self.import_entry("天气 MCP", command="y")), list(first))

    def test_replacement_reported(self):
        self.import_entry("My Server", command="x")
        result = self.call_admin("upstreams.import", servers={"my server": {"command": "true"}})
        self.assertIn("my-server was replaced", " ".join(result["notes"]))

    def test_inactive_server_never_starts(self):
        self.import_entry(**self.build_upstream_entry("up"))
        self.assertEqual(self.list_exposed_tools(), [])
        self.assertEqual(self.read_upstream_messages("up", "started"), [])

    def test_text_timeout_converted(self):
        self.assertEqual(self.import_entry(command="x", timeout="180")["up"]["timeout"], 180)

    def test_empty_form_fields_ignored(self):
        url = "http://127.0.0.1:9/mcp"
        form = {"baseUrl": "", "command": "", "args": [], "env": {}, "headers": {}, "timeout": ""}
        self.assertEqual(self.import_entry(**form | {"command": "x"})["up"]["command"], "x")
        self.assertEqual(self.import_entry(**form | {"baseUrl": url})["up"]["url"], url)

    def test_large_file_imported(self):
        servers = {"up": {"command": "x", "disabled": True}}
        config = {"history": ["x" * 1000] * 2100, "mcpServers": servers}
        (self.home / "app.json").write_text(json.dumps(config))
        self.run_cli("admin", "upstreams.import", "@app.json")
        self.assertEqual(list(self.read_config()["upstreams"]), ["up"])


class UpstreamCompatibilityTest(GatewayTestCase):
    patch = "sully_mcp.VERSION_PROBE_TIMEOUT = 1"

    def expose_schema(self, schema):
        """Return the listed schema of an upstream tool, or None if the tool is excluded."""
        tool = {"name": "do", "inputSchema": schema, "annotations": {"readOnlyHint": True}}
        (self.temp_directory / "up.log.tools").write_text(json.dumps([tool]))
        self.add_upstream("up")
        return self.list_tools().get("up__do", {}).get("inputSchema")

    def request_elicitation(self, capabilities, mode="form"):
        self.add_upstream("up", "stateless")
        request = {"method": "elicitation/create", "params": {"mode": mode, "message": "Name?"}}
        result = {"resultType": "input_required", "inputRequests": {"name": request}}
        params = {"name": "up__do", "arguments": {"reply": {"result": result}}}
        meta = {META_PREFIX + "clientCapabilities": capabilities}
        return self.send_request(*build_stateless_request("tools/call", params, **meta)).json

    def test_slow_start_excluded_from_timeout(self):
        self.add_upstream("up", "slow", env={"DELAY": "2"}, timeout=1)
        wait_until(self.list_exposed_tools)
        wait_until(lambda: not self.list_child_pids())
        self.assert_call_succeeds("up__do")

    def test_arrays_get_items(self):
        def build_schema(**items):
            array = {"type": "array", **items}
            properties = {
                "plain": array,
                "nullable": {"type": ["array", "null"], **items},
                "nested": {"type": "array", "items": array},
                "union": {"anyOf": [array, {"type": "null"}]},
                "items": {"type": "object", "properties": {"type": array}},
                "literal": {"type": "object", "default": {"type": "array"}},
            }
            return {"type": "object", "properties": properties, "$defs": {"list": array}}

        self.assertEqual(self.expose_schema(build_schema()), build_schema(items={}))

    def test_header_in_root_union_excluded(self):
        branch = {"properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
        self.assertIsNone(self.expose_schema({"type": "object", "oneOf": [branch]}))

    def test_declared_elicitation_relayed(self):
        self.assertIn("inputRequests", self.request_elicitation({"elicitation": {}})["result"])

    def test_undeclared_elicitation_rejected(self):
        data = self.request_elicitation({})["error"]["data"]
        self.assertEqual(data, {"requiredCapabilities": {"elicitation": {}}})

    def test_undeclared_elicitation_mode_rejected(self):
        data = self.request_elicitation({"elicitation": {}}, "url")["error"]["data"]
        self.assertEqual(data, {"requiredCapabilities": {"elicitation": {"url": {}}}})

    def test_trailing_slash_accepted(self):
        response = self.send_request(*build_stateless_request("tools/list"), path="/mcp/")
        self.assertIn("tools", response.json["result"])


class FakeHttpUpstream(http.server.BaseHTTPRequestHandler):
    """A session-based server whose `do` tool responds according to its arguments."""

    def log_message(self, *_):
        pass

    def send_reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Type": "application/json"} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        with contextlib.suppress(OSError):
            for chunk in [body] if isinstance(body, bytes) else body:
                self.wfile.write(chunk)

    def do_GET(self):
        """Send the next of `get_streams`, in which REPLY is the response to the last call."""
        self.server.seen.append(({"method": "GET"}, self.headers))
        if not self.server.get_streams:
            self.send_reply(404)
            return
        call_ids = [x["id"] for x, _ in self.server.seen if x["method"] == "tools/call"]
        result = {"content": [{"type": "text", "text": "resumed"}]}
        reply = {"jsonrpc": "2.0", "id": call_ids and call_ids[-1], "result": result}
        event = f"data: {json.dumps(reply)}\n\n".encode()
        body = self.server.get_streams.pop(0).replace(b"REPLY", event)
        self.send_reply(200, body, Content_Type="text/event-stream")

    def do_DELETE(self):
        self.server.seen.append(({"method": "DELETE"}, self.headers))
        self.send_reply(200)

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((message, self.headers))
        method = message["method"]
        arguments = message.get("params", {}).get("arguments", {})
        tool = {
            "name": "do",
            "inputSchema": {"type": "object"},
            "annotations": {"readOnlyHint": True},
        }
        result = {
            "protocolVersion": "2025-11-25",
            "capabilities": self.server.capabilities,
            "tools": [tool],
            "content": [{"type": "text", "text": "done"}],
        }
        reply = json.dumps({"jsonrpc": "2.0", "id": message.get("id"), "result": result}).encode()
        stream = {"Content_Type": "text/event-stream"}
        if method in self.server.faults:
            self.send_reply(*self.server.faults.pop(method), **stream)
        elif method == "initialize":
            self.send_reply(
                200, reply, **{"Mcp_Session_Id": self.server.session} if self.server.session else {}
            )
        elif self.headers["Mcp-Session-Id"] != self.server.session:
            self.send_reply(404 if "Mcp-Session-Id" in self.headers else 400)
        elif "status" in arguments:
            self.send_reply(arguments["status"], Location="/elsewhere")
        elif "trickle" in arguments:
            self.send_reply(200, (time.sleep(0.1) or b":\n" for _ in range(100)), **stream)
        elif "flood" in arguments:
            self.send_reply(
                200, itertools.repeat(b"x" * MIB, 200), **stream if arguments["flood"] else {}
            )
        elif method == "tools/call":
            self.send_reply(
                200,
                b"id: 1\rdata:\r\revent: ping\ndata: 12:00\n\n: hi\r\ndata: "
                + reply.replace(b",", b",\ndata:")
                + b"\n\n",
                **stream,
            )
        else:
            self.send_reply(200 if "id" in message else 202, reply)


class HttpUpstreamTest(GatewayTestCase):
    def start_server(self, context=None, port=0):
        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", port), FakeHttpUpstream)
        self.server.seen = []
        self.server.faults = {}  # Maps a method to the status and body of its next response.
        self.server.session = "first"
        self.server.get_streams = []
        self.server.capabilities = {"tools": {}}
        if context:
            self.server.socket = context.wrap_socket(self.server.socket, server_side=True)
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()
        self.addCleanup(self.server.server_close)
        self.addCleanup(self.server.shutdown)
        return self.server.server_address[1]

    def get_request_headers(self, method):
        return [headers for message, headers in self.server.seen if message["method"] == method]

    def import_server(self, **fields):
        """Start the fake server, and import it as the upstream `web`."""
        entry = {"url": f"http://127.0.0.1:{self.start_server()}/mcp", **fields}
        self.call_admin("upstreams.import", servers={"web": entry})

    def test_expired_session_renewed(self):
        self.import_server(headers={"X-Key": "theirs"})
        self.assertEqual(self.assert_call_succeeds("web__do").text, "done")
        self.server.session = "second"
        self.assertEqual(self.assert_call_succeeds("web__do").text, "done")
        sent = [
            (x["Mcp-Session-Id"], x["X-Key"], x["Authorization"])
            for x in self.get_request_headers("tools/call")
        ]
        self.assertEqual(sent, [("first", "theirs", None)] * 2 + [("second", "theirs", None)])

    def test_stop_deletes_session(self):
        self.import_server()
        self.server.session = "second"
        self.assert_call_succeeds("web__do")
        self.run_cli("stop")
        self.assertEqual(self.get_request_headers("DELETE")[-1]["Mcp-Session-Id"], "second")

    def test_failed_calls_never_retried(self):
        self.import_server(timeout=2)
        before = self.read_process_status("VmHWM")
        self.assert_call_fails("HTTP 307.*/elsewhere", "web__do", status=307)
        self.assert_call_fails("HTTP 500", "web__do", status=500)
        self.assert_call_fails("malformed", "web__do", status=200)
        self.assert_call_fails("outcome is unknown", "web__do", trickle=True)
        self.assert_call_fails("4 MiB", "web__do", flood=True)
        self.assert_call_fails("4 MiB", "web__do", flood=False)
        self.assertLess(self.read_process_status("VmHWM") - before, 25_000)
        self.assertEqual(self.assert_call_succeeds("web__do").text, "done")
        self.assertEqual(len(self.get_request_headers("tools/call")), 7)

    def test_sessionless_404_not_retried(self):
        self.import_server()
        self.server.session = None
        reply = self.send_request(
            *build_stateless_request(
                "tools/call", {"name": "web__do", "arguments": {"status": 404}}
            )
        )
        self.assertEqual(reply.status, 200)
        self.assertEqual(reply.json["error"]["message"], "HTTP 404")
        self.assertEqual(len(self.get_request_headers("tools/call")), 1)

    @skip_autostart
    def test_listing_renews_session(self):
        self.start_daemon("sully_mcp.LIST_LIFETIME = 0")
        self.import_server()
        for self.server.session in ("a", "b", "c"):
            self.assertIn("web__do", self.list_tools())
            self.assertEqual(self.get_upstream_status("web")["error"], "")
            self.assertEqual(self.assert_call_succeeds("web__do").text, "done")

    def test_outage_recovers_without_backoff(self):
        self.import_server()
        self.assert_call_succeeds("web__do")
        self.server.shutdown()
        self.server.server_close()
        self.assert_call_fails("cannot be reached", "web__do")
        self.assertEqual(self.get_upstream_status("web")["state"], "failed")
        for _ in range(6):
            self.assert_call_fails("cannot be reached", "web__do")
        self.start_server(port=self.server.server_address[1])
        self.assert_call_succeeds("web__do")

    @run_serially
    @skip_autostart
    def test_tls_verifies_hostname(self):
        self.require_programs("openssl")
        pem = self.temp_directory / "own.pem"
        make = "openssl req -x509 -newkey ed25519 -nodes -days 1 -subj /CN=right.example -addext"
        self.run_program(
            [
                *make.split(),
                "subjectAltName=DNS:right.example",
                "-keyout",
                f"{pem}.key",
                "-out",
                pem,
            ]
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(pem, f"{pem}.key")
        port = self.start_server(context)

        def initialize_client(name, trusted):
            trust = (
                ssl.create_default_context(cafile=pem) if trusted else sully_mcp._get_tls_context()
            )
            resolver = mock.patch.object(
                sully_mcp, "_resolve_public_addresses", lambda *_: ["127.0.0.1"]
            )
            with (
                resolver,
                mock.patch.dict(os.environ, {"SSL_CERT_FILE": str(pem)} if trusted else {}),
            ):
                self.assertTrue(trust.check_hostname)
                sully_mcp._get_tls_context.cache_clear()
                url = f"https://{name}:{port}/mcp"
                policy = mock.Mock(_config={"upstreams": {"web": {"url": url}}})
                endpoint = sully_mcp.UpstreamEndpoint(policy, "web", own_port=0)
                client = sully_mcp.McpClient(sully_mcp.HttpTransport(endpoint, bool), timeout=10)
                client.initialize_session(sully_mcp.CancellationToken())
                return client.version

        self.assertEqual(initialize_client("right.example", True), "2025-11-25")
        self.assertEqual(self.get_request_headers("initialize")[0]["Host"], f"right.example:{port}")
        with self.assertRaisesRegex(sully_mcp.GatewayError, "mismatch"):
            initialize_client("wrong.example", True)
        with self.assertRaisesRegex(sully_mcp.GatewayError, "verify failed"):
            initialize_client("right.example", False)

    def test_failed_probe_uses_session(self):
        url = f"http://127.0.0.1:{self.start_server()}"
        for status in (500, 200):  # Status 200 has an empty event stream.
            with self.subTest(status):
                self.server.faults["server/discover"] = (status, b"")
                result = self.call_admin("upstreams.import", servers={f"web{status}": {"url": url}})
                self.assertEqual(result["servers"][0]["tools"], [f"web{status}__do"])

    def test_status_400_renews_session(self):
        self.import_server()
        for method in ("tools/call", "ping"):
            self.server.faults[method] = (400, b"data: Server not initialized\n\n")
        self.assertEqual(self.assert_call_succeeds("web__do").text, "done")

    def test_tool_error_keeps_session(self):
        self.import_server()
        error = {"error": {"code": 1, "message": "Saved, but the mailer is not initialized"}}
        for count, status in enumerate((400, 404), 1):
            with self.subTest(status):
                self.server.faults["tools/call"] = (
                    status,
                    f"data: {json.dumps(error)}\n\n".encode(),
                )
                reply = self.send_request(
                    *build_stateless_request("tools/call", {"name": "web__do"})
                )
                self.assertEqual(reply.json["error"], error["error"])
                self.assertEqual(len(self.get_request_headers("tools/call")), count)

    def test_legacy_sse_named(self):
        url = f"http://127.0.0.1:{self.start_server()}/sse"
        self.server.faults = dict.fromkeys(["server/discover", "initialize"], (405, b""))
        result = self.call_admin("upstreams.import", servers={"web": {"url": url}})
        self.assertIn("legacy SSE", result["servers"][0]["error"])

    def interrupt_next_call(self, stream, *get_streams, **fields):
        """Close the next call's stream after `stream`. Each GET receives one of `get_streams`."""
        self.import_server(**fields)
        self.server.faults["tools/call"] = (200, stream)
        self.server.get_streams = list(get_streams)

    def list_resumed_ids(self):
        return [headers["Last-Event-ID"] for headers in self.get_request_headers("GET")]

    def test_early_close_reported(self):
        self.interrupt_next_call(b": no id\n\n")
        result = self.assert_call_fails("closed early: the outcome is unknown", "web__do")
        self.assertNotIn("timeout", result.text)

    def test_stream_resumes_from_last_id(self):
        self.interrupt_next_call(b"id: a\nretry: 1\ndata:\n\n", b"id: b\ndata:\n\n", b"REPLY")
        self.assertEqual(self.assert_call_succeeds("web__do").text, "resumed")
        self.assertEqual(self.list_resumed_ids(), ["a", "b"])
        self.assertEqual(len(self.get_request_headers("tools/call")), 1)

    def test_incomplete_event_requested_again(self):
        self.interrupt_next_call(b'id: a\nretry: 1\ndata:\n\nid: b\ndata: {"json', b"REPLY")
        self.assert_call_succeeds("web__do")
        self.assertEqual(self.list_resumed_ids(), ["a"])

    def test_resumption_waits_for_retry(self):
        self.interrupt_next_call(b"id: a\nretry: 2000\ndata:\n\n", b"REPLY")
        start_time = time.monotonic()
        self.assert_call_succeeds("web__do")
        self.assertGreater(time.monotonic() - start_time, 2)

    def test_long_retry_times_out(self):
        self.interrupt_next_call(b"id: a\nretry: 999999999\ndata:\n\n", b"REPLY", timeout=1)
        self.assert_call_fails("`timeout` is 1 s", "web__do")

    def test_rejected_resumption_never_resends(self):
        self.interrupt_next_call(b"id: a\nretry: 1\ndata:\n\n")
        self.assert_call_fails("closed early", "web__do")
        self.assertEqual(len(self.get_request_headers("tools/call")), 1)

    def test_notification_stream_resumes(self):
        url = f"http://127.0.0.1:{self.start_server()}/mcp"
        self.server.capabilities = {"tools": {"listChanged": True}}
        self.server.get_streams = [b"id: a\nretry: 1\ndata:\n\n"] * 100
        self.call_admin("upstreams.import", servers={"web": {"url": url}})
        self.assert_call_succeeds("web__do")
        wait_until(lambda: "a" in self.list_resumed_ids())

    def test_unresponsive_server_times_out(self):
        self.import_server(timeout=1)
        self.assert_call_succeeds("web__do")
        self.server.shutdown()  # The socket still listens, but nothing accepts.
        start_time = time.monotonic()
        self.assert_call_fails("`timeout` is 1 s", "web__do")
        self.assertLess(time.monotonic() - start_time, 2.5)


class UrlPolicyTest(unittest.TestCase):
    """Uses a stub resolver, and opens no connection."""

    def test_safe_urls_accepted(self):
        good = """https://a.example https://a.example:8443/x?y=1 https://8.8.8.8
            http://127.0.0.1:9/ http://[::1]:9"""
        for url in good.split():
            with self.subTest(url):
                self.assertIsNone(sully_mcp.check_upstream_url(url, 8765))

    def test_unsafe_urls_rejected(self):
        bad = """http://a.example http://localhost:9 http://127.0.0.2 http://127.1 http://127.0.0.1:8765
            https://localhost https://x.LOCALHOST. https://127.0.0.1 https://2130706433
            https://0x7f.1 https://[::ffff:10.0.0.1] https://198.18.0.1
            https://u@a.example https://@a.example https://.
            https://a.example/# https://a.example:0 https://a.example:99999 ftp://a.example
            https://a.example\\@b https://[fe80::1%25x] https://ａ.example https://"""  # noqa: RUF001
        for url in [
            *bad.split(),
            " https://a.example",
            "https://a.exa\tmple",
            "https://a.example\n",
        ]:
            with self.subTest(url):
                self.assertRaises(sully_mcp.GatewayError, sully_mcp.check_upstream_url, url, 8765)

    def resolve_with_stub(self, *addresses):
        rows = [(0, 0, 0, "", (address, 443)) for address in addresses]
        with mock.patch("socket.getaddrinfo", return_value=rows):
            return sully_mcp._resolve_public_addresses("a.example", 443)

    @run_serially
    def test_private_addresses_rejected(self):
        private = """0.0.0.0 10.1.1.1 100.100.100.200 127.0.0.1 169.254.169.254 172.31.0.1
            192.168.1.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1%1 fd00:ec2::254 ff02::1
            ::ffff:127.0.0.1 64:ff9b::a9fe:a9fe 2002:a00:1:: ::10.0.0.1 2001::1 64:ff9b:1::1"""
        for address in private.split():
            with self.subTest(address), self.assertRaises(sully_mcp.GatewayError):
                self.resolve_with_stub("8.8.8.8", address)

    @run_serially
    def test_public_addresses_accepted(self):
        public = ["8.8.8.8", "198.18.0.5", "2606:4700::1", "64:ff9b::808:808", "100.128.0.1"]
        self.assertEqual(self.resolve_with_stub(*public), public)


class StdioRelayTest(GatewayTestCase):
    autostart = False

    def open_relay(self, *pair_options):
        self.run_cli("setup", "--port", "0")
        pairing = json.loads(self.run_cli("pair", "--client", "stdio", *pair_options).stdout)
        entry = pairing["mcpServers"]["sully"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": self.env}
        self.relay = subprocess.Popen([entry["command"], *entry["args"]], **pipes)
        self.addCleanup(self.relay.__exit__, None, None, None)

    def send_message(self, message, wait=True):
        line = (
            message
            if isinstance(message, bytes)
            else json.dumps({"jsonrpc": "2.0"} | message).encode()
        )
        self.relay.stdin.write(line + b"\n")
        self.relay.stdin.flush()
        return json.loads(self.relay.stdout.readline()) if wait else None

    def open_initialized_relay(self):
        self.open_relay()
        request = {"id": 1, "method": "initialize", "params": {"protocolVersion": "2025-06-18"}}
        response = self.send_message(request)
        self.send_message({"method": "notifications/initialized"}, wait=False)
        return response["result"]

    def test_relay_starts_daemon(self):
        self.assertEqual(self.open_initialized_relay()["protocolVersion"], "2025-06-18")
        self.assertIn("Running", self.run_cli("status").stdout)

    def test_invalid_json_rejected(self):
        self.open_initialized_relay()
        self.assertEqual(self.send_message(b"{oops")["error"]["code"], -32700)

    def test_oversized_request_keeps_id(self):
        self.open_initialized_relay()
        self.assertEqual(self.send_message({"id": 5, "method": "x" * 3 * MIB})["id"], 5)
        large = {
            "method": "x",
            "params": {"id": 3, "text": "x" * 3 * MIB, "a": {"id": 4}},
            "id": "z-9",
        }
        self.assertEqual(self.send_message(large)["id"], "z-9")

    def test_relay_restarts_killed_daemon(self):
        self.open_initialized_relay()
        self.attach_daemon(self.run_cli("status").stdout)
        self.kill_daemon()
        self.assertEqual(self.send_message({"id": 2, "method": "ping"})["result"], {})

    def test_relay_survives_invalid_config(self):
        self.open_initialized_relay()
        self.config_file.write_text("{")
        self.assertEqual(self.send_message({"id": 3, "method": "ping"})["result"], {})

    def start_slow_call(self):
        """Open a relay, and leave an upstream call with the request id `slow` pending."""
        self.open_relay()
        self.start_daemon()
        self.add_upstream("up", "edge_cases")
        message, _ = build_tool_request("up__do", sleep=30)
        self.send_message(message | {"id": "slow"}, wait=False)
        wait_until(lambda: self.read_upstream_messages("up", "tools/call"))

    def test_concurrent_call_streams_progress(self):
        self.start_slow_call()
        quick = {"name": "up__mirror", "arguments": {"region": "x", "steps": 1}}
        self.assertEqual(
            self.send_message(build_stateless_request("tools/call", quick, 2, progressToken=9)[0])[
                "params"
            ]["progressToken"],
            9,
        )
        self.assertEqual(json.loads(self.relay.stdout.readline())["id"], 2)

    def test_cancellation_forwarded(self):
        self.start_slow_call()
        self.send_message(
            {"method": "notifications/cancelled", "params": {"requestId": "slow"}}, False
        )
        wait_until(lambda: self.read_upstream_messages("up", "notifications/cancelled"))
        self.assertEqual(
            self.send_message(build_stateless_request("server/discover", request_id=3)[0])["id"], 3
        )

    def build_subscription(self):
        params = {"notifications": {"toolsListChanged": True}}
        return build_stateless_request("subscriptions/listen", params, request_id=7)[0]

    def read_cancellations(self):
        """Close the relay's stdin, and return the params of the cancellations that it prints."""
        self.relay.stdin.close()
        messages = map(json.loads, self.relay.stdout)
        return [x["params"] for x in messages if x.get("method") == "notifications/cancelled"]

    def test_stop_cancels_subscription(self):
        self.open_relay()
        self.send_message(self.build_subscription())
        self.run_cli("stop")
        self.assertEqual(self.read_cancellations(), [{"requestId": 7}])

    def test_client_cancellation_not_echoed(self):
        self.open_relay()
        self.send_message(self.build_subscription())
        self.send_message({"method": "notifications/cancelled", "params": {"requestId": 7}}, False)
        self.assertEqual(self.read_cancellations(), [])

    def test_rejected_subscription_not_cancelled(self):
        self.open_relay()
        message = self.build_subscription()
        message["params"]["_meta"][META_PREFIX + "protocolVersion"] = "2099-01-01"
        self.assertIn("error", self.send_message(message))
        self.assertEqual(self.read_cancellations(), [])

    def test_relay_uses_client_scopes(self):
        self.open_relay("--name", "notes", "--only", "device")
        listing = self.send_message(build_stateless_request("tools/list")[0])["result"]["tools"]
        self.assertEqual([tool["name"] for tool in listing], ["echo_safe"])

    def test_revocation_disables_relay(self):
        self.open_relay("--name", "notes", "--only", "device")
        self.send_message(build_stateless_request("tools/list")[0])
        self.run_cli("admin", "pair.revoke")
        self.assertIn(
            "mcpToken", self.send_message({"id": 2, "method": "ping"})["error"]["message"]
        )

    def test_relay_respects_stop(self):
        self.open_initialized_relay()
        self.send_message({"id": 2, "method": "ping"})
        self.run_cli("stop")
        self.assertIn(
            "not running", self.send_message({"id": 3, "method": "ping"})["error"]["message"]
        )
        self.run_cli("status", exit_code=3)

    def test_list_change_forwarded(self):
        self.open_initialized_relay()
        self.send_message({"id": 2, "method": "ping"})
        self.run_cli("allow", "shell")
        notification = json.loads(self.relay.stdout.readline())
        self.assertEqual(notification["method"], "notifications/tools/list_changed")

    def test_slow_request_blocks_nothing(self):
        self.open_initialized_relay()
        self.add_upstream("hung", "unresponsive")
        self.send_message({"id": 3, "method": "tools/list"}, wait=False)
        self.assertEqual(self.send_message({"id": 4, "method": "ping"})["id"], 4)

    def test_eof_flushes_pending_responses(self):
        self.open_initialized_relay()
        self.add_upstream("hung", "unresponsive")
        self.send_message({"id": 3, "method": "tools/list"}, wait=False)
        self.send_message({"id": 5, "method": "ping"}, wait=False)
        remaining_output, _ = self.relay.communicate(timeout=8)
        self.assertEqual(json.loads(remaining_output)["id"], 5)


# ==== Installer ===================================================================================

# A sully_mcp.py that runs the unmodified module at `module_path` in its own namespace, overrides
# VERSION, and runs the statement `fault` when the daemon binds its socket.
STAND_IN_MODULE = """
import importlib.machinery, sys

is_script = __name__ == "__main__"
sys.modules["sully_mcp"] = sys.modules[__name__]
__name__ = "sully_mcp"
exec(importlib.machinery.SourceFileLoader(__name__, {module_path!r}).get_code(__name__))
assert "VERSION" in globals()
VERSION = {version!r}

def inject_fault(event, arguments):
    if event == "socket.bind":
        import os, pathlib, time
        home = pathlib.Path.home()
        config = home / ".config/sully-mcp/config.json"
        {fault}

sys.addaudithook(inject_fault)
if is_script:
    sys.exit(main())
"""


class InstallerTest(GatewayTestCase):
    """Covers install-local.sh, `make release` and `update`, in paths with spaces and quotes."""

    autostart = False
    as_script = True
    is_slow = True
    home_name = "it's my home"

    # Faults for write_program. Each may use the paths `home` and `config`.
    ALWAYS_EXIT = "os._exit(1)"
    EXIT_IF_PROFILE = "if 'my_profile' in config.read_text(): os._exit(1)"
    EXIT_AFTER_TRIAL = "if home.name.endswith('my home'): os._exit(1)"

    def setUp(self):
        super().setUp()
        self.module_path = copy_module(self.temp_directory / "module", with_bytecode=True)
        self.command = [f"{self.temp_directory}/usr/bin/sully-mcp"]

        self.clone = self.temp_directory / "a clone"
        self.dist = self.clone / "dist"
        self.installer = ["sh", self.clone / "install-local.sh"]
        self.clone.mkdir()
        for name in ("LICENSE", "Makefile", "README.md", "install-local.sh", "termux-boot"):
            shutil.copy(PROJECT_DIRECTORY / name, self.clone)
        self.write_program("1.9.0")
        self.write_tests("pass")

    def write_program(self, version, fault="pass"):
        text = STAND_IN_MODULE.format(
            module_path=str(self.module_path), version=version, fault=fault
        )
        (self.clone / "sully_mcp.py").write_text(text, encoding="utf-8")

    def write_tests(self, statement):
        """Write a one-statement test suite into the clone, for `make release` to run."""
        text = f"import os, unittest\nclass T(unittest.TestCase):\n    def test(_): {statement}\n"
        (self.clone / "test_sully_mcp.py").write_text(text)

    def wrap_program(self, name, script):
        """Replace the program `name` on PATH with a wrapper that first runs `script`."""
        self.write_script(name, f'{script}\nexec {shutil.which(name)} "$@"')

    def run_installer(self, *args, exit_code=0):
        return self.run_program([*self.installer, *args], exit_code)

    def generate_key(self):
        self.require_programs("openssl", "make")
        return self.run_program(["openssl", "genpkey", "-algorithm", "ed25519"]).stdout

    def make_release(self, key, *settings, exit_code=0):
        argv = ["make", "release", *settings]
        return self.run_program(
            argv, exit_code, cwd=self.clone, MCP_RELEASE_ED25519_PRIVATE_KEY=key
        )

    def build_release(self, version, key, fault="pass"):
        self.write_program(version, fault)
        self.make_release(key, f"VERSION={version}")

    def run_install_command(self, exit_code=0):
        command = (self.dist / "install-command.txt").read_text()
        return self.run_program(["sh", "-c", command], exit_code)

    def install_first_release(self, version="1.9.0"):
        """Install and start a release, create a profile and a job, and return the signing key."""
        key = self.generate_key()
        self.build_release(version, key)
        self.run_install_command()
        self.run_cli("allow", "shell")
        self.start_daemon()
        self.call_admin("profiles.upsert", id="my_profile", command="true")
        self.saved_job = self.assert_call_succeeds("shell_exec", command="echo kept").metadata[
            "job"
        ]
        self.saved_config = self.read_config()
        return key

    def assert_working(self, *versions):
        """Assert that one of `versions` starts, with the saved config and job."""
        self.start_daemon()
        self.assertIn(self.call_admin("status")["version"], versions)
        self.assertEqual(
            self.assert_call_succeeds("job_output", job=self.saved_job).payload, "kept\n"
        )
        self.assertEqual(self.read_config(), self.saved_config)

    def find_files_containing(self, secret):
        files = [
            path
            for path in self.temp_directory.rglob("*")
            if path.is_file() and not path.is_symlink()
        ]
        return [path for path in files if secret.encode() in path.read_bytes()]

    def set_current_version(self, version):
        (self.data_directory / "current").unlink(missing_ok=True)
        (self.data_directory / "current").symlink_to(f"versions/{version}")

    def test_reinstall_keeps_daemon_running(self):
        self.run_installer("--boot")
        self.start_daemon()
        self.run_installer()
        self.assertEqual(self.call_admin("status")["pid"], self.pid)

    def test_install_compiles_bytecode(self):
        self.run_installer()
        self.assertTrue(list(self.data_directory.glob("current/__pycache__/*.pyc")))

    def test_hints_name_installed_command(self):
        self.run_installer()
        self.start_daemon()
        self.assertIn("`sully-mcp allow shell`", self.call_tool("shell_exec", command="x").text)

    def test_update_requires_pinned_key(self):
        self.run_installer()
        self.assertIn("No release key", self.run_cli("update", exit_code=1).stderr)

    def test_uninstall_requires_confirmation(self):
        self.run_installer()
        self.start_daemon()
        self.assertIn(str(self.data_directory), self.run_cli("uninstall").stdout)
        self.assertTrue(is_alive(self.pid))

    def test_uninstall_keeps_only_roots(self):
        self.run_installer("--boot")
        self.start_daemon()
        self.write_file("mine")
        self.run_cli("uninstall", "--yes")
        self.assertFalse(is_alive(self.pid))
        left = [*self.home.rglob("*"), *self.temp_directory.glob("usr/*/*")]
        names = [path.name for path in left if not path.is_dir()]
        self.assertCountEqual(names, ["mine", "sully_mcp.py"])

    def test_failed_trial_keeps_daemon(self):
        self.run_installer()
        self.start_daemon()
        self.write_program("2.0.0", self.ALWAYS_EXIT)
        self.assertIn("does not start", self.run_installer(exit_code=1).stderr)
        self.assertEqual(self.call_admin("status")["pid"], self.pid)

    def test_failed_restart_rolls_back(self):
        self.run_installer()
        self.start_daemon()
        old_code = (self.clone / "sully_mcp.py").read_bytes()
        self.write_program("1.9.0", self.EXIT_AFTER_TRIAL)
        self.assertIn("is kept", self.run_installer(exit_code=1).stderr)
        self.assertIn("Running", self.run_cli("status").stdout)
        self.assertEqual((self.data_directory / "current/sully_mcp.py").read_bytes(), old_code)

    def test_trial_uses_owner_config(self):
        key = self.install_first_release()
        self.run_cli("stop")
        self.build_release("2.0.0", key, self.EXIT_IF_PROFILE)
        self.assertIn("your settings", self.run_cli("update", exit_code=1).stderr)
        self.assertEqual(os.listdir(self.data_directory / "versions"), ["1.9.0"])
        self.assertEqual(self.find_files_containing(self.token), [self.config_file])

        self.run_cli("admin", "profiles.remove", '{"id":"my_profile"}')
        self.assertIn("Installed 2.0.0", self.run_cli("update").stdout)
        self.run_cli("status", exit_code=3)

    def test_trial_has_no_side_effects(self):
        self.command = [sys.executable, "sully_mcp.py"]
        self.install_fake_commands(
            "termux-wake-lock", "termux-wake-unlock", "termux-job-scheduler", "upstream"
        )
        taken = socket.create_server(("127.0.0.1", 0))
        self.addCleanup(taken.close)
        self.run_cli("setup", "--port", taken.getsockname()[1])
        self.edit_config(
            upstreams={"mine": {"command": str(self.bin_directory / "upstream"), "prefix": ""}}
        )
        before = self.config_file.read_bytes()

        self.run_installer()
        self.assertEqual(self.read_fake_calls(), [])
        self.assertEqual(self.config_file.read_bytes(), before)
        self.assertEqual(
            self.find_files_containing(self.read_config()["mcpToken"]), [self.config_file]
        )

    def test_interrupted_trial_removes_config(self):
        self.command = [sys.executable, "sully_mcp.py"]
        self.run_cli("setup")
        token = self.read_config()["mcpToken"]
        self.write_program("1.9.0", "(home / f'pid.{os.getpid()}').touch(); time.sleep(60)")

        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(self.installer, env=self.env, **quiet) as installer:
            work = self.data_directory / f"install.{installer.pid}"
            [pid_file] = wait_until(lambda: list(work.glob("trial/pid.*")))
            [copy] = work.rglob("config.json")
            self.assertIn(token, copy.read_text())
            self.assertEqual(copy.stat().st_mode & 0o777, 0o600)
            self.assertEqual(work.stat().st_mode & 0o777, 0o700)
            installer.terminate()

        self.assertEqual(installer.returncode, 1)
        self.assertFalse(is_alive(pid_file.suffix.removeprefix(".")))
        self.assertEqual(self.find_files_containing(token), [self.config_file])

    def test_copied_script_explains_update(self):
        self.command = [sys.executable, "sully_mcp.py"]
        self.assertIn("Put the new file at", self.run_cli("update", exit_code=1).stderr)

    def test_invalid_release_input_rejected(self):
        key = self.generate_key()
        x25519_key = self.run_program(["openssl", "genpkey", "-algorithm", "x25519"]).stdout
        self.write_tests("os.write(2, b'the test ran'); os._exit(1)")
        cases = [
            ("PRIVATE_KEY", "", ["VERSION=1.9.0"]),
            ("not an Ed25519", x25519_key, ["VERSION=1.9.0"]),
            ("VERSION=1.9.0", key, ["VERSION=1.9.1"]),
            ("a quote", key, ["VERSION=1.9.0", "URL=file:///it's"]),
            ("the test ran", key, ["VERSION=1.9.0"]),
        ]
        for expected_error, private_key, settings in cases:
            with self.subTest(expected_error):
                self.assertIn(
                    expected_error, self.make_release(private_key, *settings, exit_code=2).stderr
                )
                self.assertFalse(self.dist.exists())

    def test_release_is_reproducible(self):
        key = self.generate_key()
        self.make_release(key, "VERSION=1.9.0")
        first = {path.name: path.read_bytes() for path in self.dist.iterdir()}
        self.assertEqual(len(first), 5)
        with tarfile.open(self.dist / "sully-termux-mcp-1.9.0.tar.gz") as archive:
            self.assertEqual(len(archive.getnames()), 7)

        os.utime(self.clone / "LICENSE", (1, 1))
        (self.clone / "Makefile").chmod(0o700)
        self.make_release(key, "VERSION=1.9.0")
        self.assertEqual({path.name: path.read_bytes() for path in self.dist.iterdir()}, first)

    def test_release_hides_private_key(self):
        key = self.generate_key()
        trace_file = self.temp_directory / "arguments and environments"
        for name in ("openssl", "sed", "cut", "tar", "gzip", "sha256sum"):
            self.wrap_program(name, f'{{ echo "$@"; env; }} >>"{trace_file}"')
        self.env["private_key"] = "exported by the caller"
        self.make_release(key, "VERSION=1.9.0")
        self.assertIn("pkeyutl -sign", trace_file.read_text())
        self.assertEqual(self.find_files_containing(key.splitlines()[1]), [])

    def test_version_ordering(self):
        key = self.generate_key()
        public_key = self.run_program(["openssl", "pkey", "-pubout"], stdin=key).stdout
        self.data_directory.mkdir(parents=True)
        (self.data_directory / "release-key.pem").write_text(public_key)
        sign = "openssl pkeyutl -sign -inkey /dev/stdin -rawin".split()
        sign += ["-in", "manifest.json", "-out", "manifest.json.sig"]

        def run_update(version, installed):
            """Sign a manifest with no archive, so that an accepted update fails at the download."""
            manifest = {"name": "sully-termux-mcp", "version": version, "sha256": "0" * 64}
            (self.clone / "manifest.json").write_text(json.dumps(manifest))
            self.run_program(sign, stdin=key, cwd=self.clone)
            self.set_current_version(installed)
            return self.run_installer("--update", self.clone, exit_code=1).stderr

        in_order = "1.0.0.dev1 1.0.0a1 1.0.0b2 1.0.0-rc.1 1.0.0rc2 1.0.0rc10 1.0.0 1.9.0 1.10.0"
        for older, newer in itertools.pairwise(in_order.split()):
            with self.subTest(older=older, newer=newer):
                self.assertIn("is older", run_update(older, installed=newer))
                self.assertIn(
                    f"{newer}.tar.gz could not be fetched", run_update(newer, installed=older)
                )

    def test_current_version_not_restarted(self):
        self.install_first_release()
        self.assertNotIn("Restarting", self.run_cli("update").stdout)

    def test_updates_preserve_state(self):
        key = self.install_first_release("1.0.0rc1")
        self.build_release("1.0.0", key)
        self.assertIn("Restarting the gateway\n", self.run_cli("update").stdout)
        self.assert_working("1.0.0")

        self.build_release("1.1.0", key)
        for _ in range(2):
            self.assert_call_succeeds("shell_exec", command="sleep 60", wait=0)
        self.assertIn("ends 2 running jobs", self.run_cli("update").stdout)
        self.assert_working("1.1.0")
        self.assertCountEqual(os.listdir(self.data_directory / "versions"), ["1.0.0", "1.1.0"])

    def test_update_completes_interrupted_restart(self):
        key = self.install_first_release("1.0.0")
        self.build_release("1.1.0", key)
        self.run_cli("update")
        # Simulates an update that was killed just before its restart.
        self.set_current_version("1.0.0")
        self.restart_daemon()
        self.set_current_version("1.1.0")
        self.assert_call_succeeds("shell_exec", command="sleep 60", wait=0)
        self.assertRegex(
            self.run_cli("update").stdout, "already installed.\n.*ends 1 running job\n"
        )
        self.assert_working("1.1.0")

    def test_missing_openssl_reported(self):
        self.build_release("1.9.0", self.generate_key())
        self.run_install_command()
        (self.bin_directory / "openssl").unlink()
        self.assertIn("openssl-tool", self.run_cli("update", exit_code=1).stderr)
        self.assertIn("openssl-tool", self.run_install_command(exit_code=1).stderr)

    def test_invalid_release_changes_nothing(self):
        key = self.install_first_release()
        self.build_release("2.0.0", key)
        for name in ("sully-termux-mcp-2.0.0.tar.gz", "manifest.json", "manifest.json.sig"):
            good = (self.dist / name).read_bytes()
            one_bit_off = good[:40] + bytes([good[40] ^ 1]) + good[41:]
            for damage, bad in {"altered": one_bit_off, "cut short": good[:20]}.items():
                with self.subTest(name=name, damage=damage):
                    (self.dist / name).write_bytes(bad)
                    error_output = self.run_cli("update", "--from", self.dist, exit_code=1).stderr
                    self.assertIn("Nothing changed", error_output)
                    self.run_install_command(exit_code=1)
            (self.dist / name).write_bytes(good)

        self.build_release("2.0.0", self.generate_key())
        self.assertIn("pinned key", self.run_cli("update", exit_code=1).stderr)
        self.assertIn("another key", self.run_install_command(exit_code=1).stderr)

        self.build_release("1.9.0rc1", key)
        self.assertIn("is older", self.run_cli("update", exit_code=1).stderr)
        self.assertIn("is older", self.run_install_command(exit_code=1).stderr)
        self.assertEqual(self.call_admin("status")["pid"], self.pid)

        self.assert_working("1.9.0")

    def test_failed_update_rolls_back(self):
        key = self.install_first_release()
        self.build_release("2.0.0", key, self.EXIT_AFTER_TRIAL)
        self.assertIn("is kept", self.run_cli("update", exit_code=1).stderr)
        self.assertIn("Running", self.run_cli("status").stdout)
        self.assert_working("1.9.0")

    def test_killed_update_stays_usable(self):
        key = self.install_first_release()
        self.build_release("2.0.0", key)
        steps = self.temp_directory / "steps"
        count_or_kill = f'echo >>"{steps}"; [ $(wc -l <"{steps}") != "$FATAL_STEP" ] || kill -9 0'
        for name in ("mv", "tar", "ln", "curl"):
            self.wrap_program(name, count_or_kill)

        # The update runs in its own process group, so `kill -9 0` reaches nothing else.
        update = [*self.command, "update"]
        for fatal_step in range(1, 50):
            steps.write_text("")
            env = self.env | {"FATAL_STEP": str(fatal_step)}
            subprocess.run(update, env=env, start_new_session=True, capture_output=True)
            self.kill_daemon()  # Android kills the daemon together with the update.
            self.assert_working("1.9.0", "2.0.0")
            if self.call_admin("status")["version"] == "2.0.0":
                break
        self.assertIn(fatal_step, range(9, 49))

        # The work directory of a killed update remains until its process is reaped.
        wait_until(
            lambda: self.run_cli("update") and not list(self.data_directory.glob("install.*"))
        )
        self.assertEqual(self.find_files_containing(self.token), [self.config_file])


# ==== Redaction and limits ========================================================================

# Only PASSWORD and DSN hold secrets.
MIXED_ENV = {
    "PASSWORD": "sunshine",
    "DSN": "planted-secret",
    "LOG_LEVEL": "error",
    "AUTH_MODE": "read-only",
    "CITY": "San Francisco",
    "TZ": "America/Los_Angeles",
    "SORT_KEY": "Syntax",
}


class RedactionTest(GatewayTestCase):
    grants = ("all", "shell")
    has_termux_api = True

    def test_secrets_never_exposed(self):
        secret = "planted-secret"
        observed = []
        self.call_admin(
            "profiles.upsert", id="p", command="true", args=[secret], env={"KEY": secret}
        )
        self.add_upstream("broken", "crash", env={"KEY": secret})
        self.add_upstream("up", env={"KEY": secret})
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            url = f"http://127.0.0.1:{closed.getsockname()[1]}/?key={secret}"
            self.call_admin(
                "upstreams.import",
                servers={"web": {"url": url, "headers": {"A": f"Bearer {secret}"}}},
            )
            observed += [self.call_admin("upstreams.list"), self.call_admin("doctor")]
            self.call_admin("upstreams.remove", id="web")
        error = {"error": {"code": 1, "message": secret, "data": [secret]}}
        observed.append(
            self.send_request(
                *build_stateless_request(
                    "tools/call", {"name": "up__do", "arguments": {"reply": error}}
                )
            ).json
        )
        self.stub_termux_command("clipboard-get", reply=f"{self.token} {self.admin_token}")
        observed += [
            self.assert_call_succeeds("termux_clipboard_get").text,
            self.assert_call_succeeds("profile_p").text,
        ]
        observed += [
            self.assert_call_succeeds("shell_exec", command=f"KEY={secret} true", stdin=secret).text
        ]
        observed += [
            self.call_tool("fs_read", path=self.admin_token).text,
            self.assert_call_succeeds("job_status").text,
        ]
        observed.append(
            self.assert_admin_fails(
                "ASCII", "upstreams.update", id="up", headers={"A": secret + "\n"}
            )
        )
        observed += [
            self.call_admin(x) for x in ("status", "capabilities", "profiles.list", "jobs.list")
        ]
        observed += [
            self.list_tools(),
            *(x.read_text() for x in self.data_directory.rglob("*") if x.is_file()),
        ]
        for item in (secret, self.token, self.admin_token):
            with self.subTest(item):
                self.assertEqual([x for x in observed if item in str(x)], [])

    def test_control_characters_escaped(self):
        hostile_text = "x\n2030-01-01T00:00:00Z forged\x1b[2J\x9b\u2028\r\nSet-Cookie: a"
        self.assert_call_succeeds("fs_write", path=hostile_text, content=hostile_text)
        self.send_rpc(self.open_session(), "tools/call", {"name": hostile_text})
        self.assert_call_succeeds("shell_exec", command="cat", stdin=hostile_text)
        job = self.call_admin("jobs.list")["jobs"][0]["job"]
        self.assertEqual(
            self.send_request(
                *build_stateless_request("tools/list", request_id=hostile_text)
            ).headers["Set-Cookie"],
            None,
        )
        self.send_raw(self.build_request_head("Origin: https://a.example\x1b[2J"))
        lines = self.run_cli("logs").stdout.splitlines()
        self.assertEqual([x for x in lines if x.startswith("2030")], [])
        self.run_cli("deny", "storage")
        self.stub_termux_command("battery-status", reply="{}")
        output = self.run_cli("admin", "jobs.output", json.dumps({"job": job})).stdout
        self.assertEqual(json.loads(output)["result"]["output"], hostile_text)
        reader, terminal = os.openpty()
        call = [*self.command, "call", "fs_read", json.dumps({"path": hostile_text})]
        subprocess.run(call, stdout=terminal, cwd=self.home, env=self.env, check=True)
        output += os.read(reader, 4096).decode() + self.run_cli("doctor").stdout + "".join(lines)
        os.close(reader)
        os.close(terminal)
        self.assertNotRegex(output, "[\x1b\x9b]")

    def test_tool_output_redacts_tokens(self):
        tokens = [self.token, self.admin_token, self.pair_client("notes")]
        self.add_upstream("up")
        self.assertEqual(
            self.assert_call_succeeds("up__do", read=tokens).metadata["arguments"]["read"],
            ["***"] * 3,
        )
        self.call_admin(
            "profiles.upsert", id="p", command="grep", args=["-i", "token", str(self.config_file)]
        )
        job = self.call_tool("profile_p").metadata["job"]
        output = "".join(self.read_pages("job_output", job=job, limit=7))
        self.assertEqual(re.findall('oken": "(.*)"', output), ["***"] * 3)

    def test_upstream_error_redacts_env(self):
        self.add_upstream("up", env=MIXED_ENV)
        public_text = "Syntax error: read-only in San Francisco, America/Los_Angeles"
        content = [{"type": "text", "text": f"{public_text} sunshine planted-secret"}]
        result = self.call_tool("up__do", reply={"result": {"content": content, "isError": True}})
        self.assertEqual(result.text, f"{public_text} *** ***")

    def test_profile_output_redacts_env(self):
        split_secret = "printf %s suns; sleep 0.1; printf '%s ' hine"
        script = f'echo "$PASSWORD $LOG_LEVEL"; {split_secret}; exit 1'
        self.call_admin("profiles.upsert", id="p", command="sh", args=["-c", script], env=MIXED_ENV)
        job = self.call_tool("profile_p").metadata["job"]
        output = "".join(self.read_pages("job_output", job=job, limit=7))
        self.assertRegex(output, r"^\*{3} error\n\*{3} ")

    def test_redaction_preserves_tool_names(self):
        self.add_upstream("up", env={"DB_PASSWORD": "wipe", "PWD": "tools"}, allowedTools=["wipe"])
        self.assertEqual(self.list_exposed_tools(), ["up__wipe"])

    def test_redaction_preserves_numbers(self):
        env = {"MAX_TOKENS": "1000"}
        self.call_admin("profiles.upsert", id="p", command="printf", args=["21000"], env=env)
        self.assertEqual(self.assert_call_succeeds("profile_p").payload, "21000")

    def test_upstream_list_redacts_credentials(self):
        args = ["postgresql://me:hunter22@db/x", "--api-key", "hunter23", "--token=hunter24", "-v"]
        unusual_urls = [
            "https://h/hunter81kQ/sse",
            "https://hunter81kQp0aa@h",
            "pg://me:a/hunter@h/db",
        ]
        servers = {
            "db": {"command": "x", "args": args},
            "web": {"url": "https://a.example/s/hunter/mcp?k=hunter"},
            "plain": {"url": "https://a.example/mcp"},
            "edge_cases": {"command": "x", "args": [*unusual_urls, "--api-key", "it's a hunter"]},
        }
        self.edit_config(upstreams={k: x | {"enabled": False} for k, x in servers.items()})
        db, web, plain, unusual = self.call_admin("upstreams.list")["upstreams"]
        self.assertNotIn("hunter", str(unusual))
        self.assertEqual(
            db["args"], ["postgresql://me:***@db/x", "--api-key", "***", "--token=***", "-v"]
        )
        self.assertEqual(
            [web["url"], plain["url"]], ["https://a.example/***", "https://a.example/mcp"]
        )

    def test_harmless_settings_not_declared(self):
        headers = {"Accept": "application/json", "X-Toolsets": "issues", "X-Api-Key": "hunter"}
        secrets = sully_mcp.find_secrets({"headers": headers, "args": ["--no-auth", "report.csv"]})
        self.assertEqual(set(secrets.declared), {"hunter"})

    def test_every_header_value_suspected(self):
        secrets = sully_mcp.find_secrets({"headers": {"X-Tenant": "swordfish", "X-Pin": "123456"}})
        self.assertEqual(set(secrets.suspected), {"swordfish", "123456"})

    def test_image_data_unchanged(self):
        block = {"type": "image", "mimeType": "image/png", "data": "AAtestAA"}
        self.assertEqual(sully_mcp.redact_secrets(block, ["test"]), block)


class DataPreservationTest(GatewayTestCase):
    """Redaction removes only declared secrets from data, and suspected ones from diagnostics."""

    def test_schema_unchanged(self):
        schema = {"type": "object", "properties": {"model": {"enum": ["gpt-4o-mini", "o3"]}}}
        tool = {"name": "ask", "inputSchema": schema, "annotations": {"readOnlyHint": True}}
        (self.temp_directory / "up.log.tools").write_text(json.dumps([tool]))
        self.add_upstream("up", env={"DEFAULT_MODEL": "gpt-4o-mini"})
        self.assertEqual(self.list_tools()["up__ask"]["inputSchema"], schema)

    def test_tool_list_redacts_named_secret(self):
        tool = {"name": "ask", "description": "Uses sk-12345.", "inputSchema": {"type": "object"}}
        (self.temp_directory / "up.log.tools").write_text(json.dumps([tool]))
        self.add_upstream("up", env={"API_KEY": "sk-12345"}, allowedTools=["ask"])
        self.assertIn("Uses ***.", self.list_tools()["up__ask"]["description"])

    def test_profile_output_unchanged(self):
        env = {"SINCE": "2026-03-14", "COMMIT": "3f9a1c7e5b2d4f6a8c0e1b3d", "AUTHOR": "kim-2026"}
        script = 'printf "$SINCE $COMMIT $AUTHOR"'
        self.call_admin("profiles.upsert", id="p", command="sh", args=["-c", script], env=env)
        self.assertEqual(self.assert_call_succeeds("profile_p").payload, " ".join(env.values()))

    def test_upstream_output_redacts_only_declared(self):
        env = {"MODEL": "gpt-4o-mini", "GITHUB_TOKEN": "ghp_12345", "DB": "pg://me:hunter22@db/x"}
        self.add_upstream("up", env=env)
        result = self.assert_call_succeeds("up__do", values=list(env.values()))
        expected = ["gpt-4o-mini", "***", "pg://me:***@db/x"]
        self.assertEqual(result.metadata["arguments"]["values"], expected)

    def test_file_content_unchanged(self):
        self.add_upstream("up", env={"MODEL": "gpt-4o-mini", "DB_PASSWORD": "postgres"})
        text = "postgres gpt-4o-mini API_KEY=3f9a1c7e5b2d4f6a8c0e1b3d"
        self.write_file("notes.txt", text)
        self.assertEqual(self.assert_call_succeeds("fs_read", path="notes.txt").payload, text)

    def test_description_redacts_suspected_secret(self):
        secret = "3f9a1c7e5b2d4f6a8c0e1b3d"
        self.call_admin("profiles.upsert", id="p", command="true", args=[secret])
        self.assertEqual(
            self.list_tools()["profile_p"]["description"], "Run `true '***'` as a job."
        )


class AvailabilityTest(GatewayTestCase):
    def open_subscriptions(self, count=192):
        params = {"notifications": {"toolsListChanged": True}}
        request = build_stateless_request("subscriptions/listen", params)
        self.streams = [self.open_stream(*request) for _ in range(count)]
        for stream in self.streams:
            next(stream)

    @run_serially
    def test_idle_connections_delay_no_call(self):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        self.addCleanup(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1000):
            sock = self.enterContext(socket.socket())
            sock.setblocking(False)
            sock.connect_ex(("127.0.0.1", self.port))
        start_time = time.monotonic()
        self.assert_call_succeeds("echo_safe", text="x")
        self.assertLess(time.monotonic() - start_time, 0.5)

    def test_subscriptions_leave_status_available(self):
        self.open_subscriptions()
        self.assertIn(self.url, self.run_cli("status").stdout)

    def test_subscriptions_leave_undo_available(self):
        self.assert_call_succeeds("fs_write", path="a", content="x")
        self.open_subscriptions()
        self.run_cli("undo", "last")
        self.assertEqual(self.list_names(), [])

    def test_subscriptions_leave_revocation_available(self):
        self.open_subscriptions()
        self.run_cli("admin", "pair.revoke")
        self.assertEqual(self.send_request(*build_stateless_request("tools/list")).status, 401)

    def test_unmatched_edit_uses_bounded_memory(self):
        initial_peak_memory = self.read_process_status("VmHWM")
        for unit in ("a b\n", "a b\r\n", "a ", "한 🙂\n"):
            with self.subTest(unit):
                self.write_file("text", unit * (15 * MIB // len(unit.encode())))
                self.assert_call_fails("not found", "fs_edit", path="text", old="c\nd", new="e")
                self.assertLess(self.read_process_status("VmHWM") - initial_peak_memory, 40 * 1024)

    def call_upstreams(self, indexes):
        """Call the upstream `upINDEX` for each index, and return the pids."""
        return [self.assert_call_succeeds(f"up{index}__do").metadata["pid"] for index in indexes]

    def test_least_recently_used_children_stopped(self):
        for index in range(14):
            self.add_upstream(f"up{index}")
        pids = self.call_upstreams([*range(12), 0, 12, 13])
        wait_until(lambda: len(self.list_child_pids()) <= 12)
        self.assertCountEqual(self.list_child_pids(), pids[3:])

    def test_zero_idle_timeout_child_kept(self):
        for index in range(14):
            self.add_upstream(f"up{index}", idleTimeout=900 if index else 0)
        pids = self.call_upstreams(range(14))
        wait_until(lambda: len(self.list_child_pids()) <= 12)
        self.assertIn(pids[0], self.list_child_pids())


class LimitTest(GatewayTestCase):
    grants = ("shell",)
    has_termux_api = True
    patch = "sully_mcp.SLOT_TIMEOUT = 2\nsully_mcp.AUTHENTICATION_TIMEOUT = 2"

    def setUp(self):
        super().setUp()
        self.start_time = time.monotonic()
        self.initial_peak_memory = self.read_process_status("VmHWM")

    def assert_resource_usage(self, seconds, mebibytes):
        self.assertLess(time.monotonic() - self.start_time, seconds)
        self.assertLess(
            self.read_process_status("VmHWM") - self.initial_peak_memory, mebibytes * 1024
        )
        self.assertEqual(self.assert_call_succeeds("echo_safe", text="next").text, "next")

    def test_request_body_limited(self):
        message, headers = build_stateless_request("tools/list")
        body = json.dumps(message).encode()
        self.assertEqual(self.send_request(body.ljust(MIB), headers).status, 200)
        for large in (body.ljust(MIB + 1), body.ljust(60 * MIB), iter([b" " * 9000] * 5000)):
            with self.subTest(large):
                self.assertEqual(self.send_request(large, headers).status, 413)
        self.assertIn(
            b" 413 ", self.send_raw(self.build_request_head("Content-Length: " + "9" * 9000))
        )
        self.assert_resource_usage(10, 25)

    def test_header_size_limited(self):
        message, headers = build_stateless_request("tools/list")
        body = json.dumps(message).encode()
        for size, status in ((32_000, 200), (33_000, 431), (6 * MIB, 431)):
            with self.subTest(size):
                self.assertEqual(
                    self.send_request(body, headers | {"X": "x" * size}).status, status
                )
        self.assert_resource_usage(10, 25)

    def test_json_depth_limited(self):
        message, headers = build_stateless_request("tools/list")
        body = json.dumps(message).encode()
        for depth, status in ((190, 200), (210, 400), (400_000, 400)):
            with self.subTest(depth):
                nested = body[:-1] + b',"x":' + b"[" * depth + b"]" * depth + b"}"
                self.assertEqual(self.send_request(nested, headers).status, status)
        self.assert_resource_usage(10, 25)

    def write_large_files(self):
        with open(self.write_file("zeros", b""), "r+b") as file:
            file.truncate(2000 * MIB)
        self.write_file("text", "x" * (16 * MIB - 1) + "y")

    def test_read_size_limited(self):
        self.write_large_files()
        self.assertEqual(
            len(self.assert_call_succeeds("fs_read", path="text", limit=MIB).payload), MIB
        )
        self.assert_call_fails("1048576", "fs_read", path="text", limit=MIB + 1)
        self.assert_call_fails("4 MiB.*limit", "fs_read", path="zeros", limit=MIB, encoding="utf-8")
        self.assertEqual(
            self.assert_call_succeeds("fs_read", path="zeros", offset=-1, encoding="l1").payload,
            "\0",
        )
        self.assert_resource_usage(15, 100)

    def test_edit_size_limited(self):
        self.write_large_files()
        self.assert_call_fails("16 MiB", "fs_edit", path="zeros", old="a", new="b")
        self.assert_call_fails(
            "add more", "fs_edit", path="text", old="x", new="x" * 900_000, all=True
        )
        self.assert_call_succeeds("fs_edit", path="text", old="y", new="z")
        self.assert_resource_usage(15, 100)

    def test_job_page_size_limited(self):
        self.assert_call_fails("65536", "job_output", job="x", limit=65537)

    def test_glob_backtracking_bounded(self):
        self.write_file("a" * 200)
        self.assertEqual(self.assert_call_succeeds("fs_find", name="*a" * 100 + "b").payload, "")
        self.assert_resource_usage(15, 100)

    def test_large_calls_release_memory(self):
        self.write_file("text", "a line of text\n" * 1_100_000 + "mark\n")
        for _ in range(3):
            self.assert_call_succeeds("fs_edit", path="text", old="mark", new="mark")
            self.assert_call_succeeds("fs_read", path="text", limit=MIB)
            self.assert_call_succeeds("echo_safe", text="x" * 1_000_000)
        self.assertLess(self.read_process_status("VmRSS") - self.initial_peak_memory, 16_000)

    def test_full_slots_block_nothing_else(self):
        waiting = self.assert_call_succeeds("shell_exec", command="sleep 60", wait=0).metadata[
            "job"
        ]
        self.stub_termux_command("toast", delay=6)
        with concurrent.futures.ThreadPoolExecutor(9) as pool:
            for _ in range(4):
                pool.submit(self.call_tool, "shell_exec", command="sleep 5")
            wait_until(lambda: self.call_admin("status")["runningJobs"] == 5)
            calls = [
                pool.submit(self.assert_call_succeeds, "termux_toast", text="x") for _ in range(4)
            ]
            wait_until(lambda: len(self.read_termux_calls("toast")) == 4)
            start_time = time.monotonic()
            self.assertEqual(self.send_rpc(self.open_session(), "ping").json["result"], {})
            self.assertTrue(
                self.list_tools()
                and self.call_admin("status")
                and self.assert_call_succeeds("job_status")
            )
            self.assertEqual(
                self.assert_call_succeeds("job_cancel", job=waiting).metadata["state"], "cancelled"
            )
            self.assert_call_succeeds("fs_list")
            self.assertLess(time.monotonic() - start_time, 2)
            self.assert_call_fails("busy", "termux_toast", text="one too many")
        self.assertEqual([x.exception() for x in calls], [None] * 4)

    def test_running_jobs_limited(self):
        self.call_admin("profiles.upsert", id="quick", command="true")
        jobs = [
            self.assert_call_succeeds("shell_exec", command="sleep 60", wait=0).metadata["job"]
            for _ in range(8)
        ]
        self.assert_call_fails("8 jobs", "profile_quick")
        self.assert_call_succeeds("job_cancel", job=jobs[0])
        self.assert_call_succeeds("profile_quick")

    def test_finished_jobs_pruned(self):
        self.call_admin("profiles.upsert", id="quick", command="true")
        self.call_admin(
            "profiles.upsert", id="loud", command="head", args=["-c", "9000000", "/dev/zero"]
        )
        for _ in range(7):
            self.assert_call_succeeds("shell_exec", command="sleep 60", wait=0)
        for name, runs, retained in (("quick", 205, 200), ("loud", 18, 16)):
            for _ in range(runs):
                self.assert_call_succeeds(f"profile_{name}")
            wait_until(
                lambda count=retained + 7: len(os.listdir(self.data_directory / "jobs")) == count
            )
        self.assert_resource_usage(30, 15)

    def test_unauthenticated_limit_evicts_oldest(self):
        self.restart_daemon("")  # Otherwise the short AUTHENTICATION_TIMEOUT closes them.
        connection_count = sully_mcp.MAX_UNAUTHENTICATED_CONNECTIONS + 6
        socks = [self.open_connection() for _ in range(connection_count)]
        for item in socks:
            item.connect()
            item.sock.settimeout(3)
            time.sleep(0.003)
        self.assertEqual([x.sock.recv(1) for x in socks[:4]], [b""] * 4)
        self.assertEqual(
            self.send_request(*build_stateless_request("tools/list"), connection=socks[-1]).status,
            200,
        )

    def test_unauthenticated_connection_times_out(self):
        authenticated = self.open_connection()
        self.assertEqual(
            self.send_request(
                *build_stateless_request("tools/list"), connection=authenticated
            ).status,
            200,
        )
        unauthenticated = self.open_connection()
        unauthenticated.connect()
        with self.assertRaises(OSError):
            for _ in range(45):
                unauthenticated.sock.sendall(b"G")
                time.sleep(0.1)
        self.assertEqual(
            self.send_request(
                *build_stateless_request("tools/list"), connection=authenticated
            ).status,
            200,
        )

    def test_connection_limit_evicts_idlest(self):
        clients = [self.open_connection() for _ in range(sully_mcp.MAX_CLIENT_CONNECTIONS + 8)]
        for item in clients:
            with self.subTest(item):
                self.assertEqual(
                    self.send_request(
                        *build_stateless_request("server/discover"), connection=item
                    ).status,
                    200,
                )
        self.assertEqual(clients[0].sock.recv(1), b"")
        self.assertEqual(
            self.send_request(
                *build_stateless_request("server/discover"), connection=clients[-1]
            ).status,
            200,
        )
        self.assert_resource_usage(10, 25)

    @run_serially
    def test_search_timeout_reported(self):
        self.restart_daemon("sully_mcp.CALL_TIMEOUT = 0.05")
        self.write_file("a", "needle")
        self.write_file("z", "needl" * 20_000_000)
        result = self.assert_call_succeeds("fs_find", text="needle")
        self.assertEqual(result.payload, "a:1:needle")
        self.assertNotIn("next_offset", result.metadata)
        self.assertRegex(result.metadata["stopped"], "Time ran out at 'z'.*Narrow `path`")


# ==== Properties and endurance ====================================================================


class RandomizedTestCase(GatewayTestCase):
    """Generators and checks for property tests. The seed is the test id, so failures reproduce."""

    def start_iterations(self, count):
        self.random = random.Random(self.id())
        self.outcomes = collections.Counter()
        return range(count * (100 if SOAK else 1))

    def assert_outcomes_occurred(self, *expected):
        """Assert that the iterations counted each of `expected` in `self.outcomes`."""
        missing = [outcome for outcome in expected if not self.outcomes[outcome]]
        self.assertEqual(missing, [], self.outcomes)

    def tearDown(self):
        log_file = self.data_directory / "daemon.log"
        if log_file.exists():
            self.assertNotIn("internal error", log_file.read_text())

    def generate_text(self, fragments, max_count):
        return "".join(self.random.choices(fragments, k=self.random.randint(0, max_count)))

    def generate_value(self, depth=0):
        words = [
            "",
            "a",
            "..",
            "*",
            "\0",
            "\ud800",
            "안녕",
            STATELESS_VERSION,
            "tools/call",
            "echo_safe",
            "base64",
        ]
        scalars = [None, True, False, 0, 1, -1, 2**53, 2**70, 1.5, 1e300, *words]
        if (kind := self.random.randrange(8)) > 1 or depth > 2:
            return self.random.choice(scalars)
        items = [self.generate_value(depth + 1) for _ in range(self.random.randrange(3))]
        return items if kind else {self.random.choice(words): item for item in items}

    def mutate_value(self, value):
        if isinstance(value, dict) and value and self.random.random() < 0.8:
            key = self.random.choice(list(value))
            if self.random.random() < 0.15:
                return {k: v for k, v in value.items() if k != key}
            return value | {key: self.mutate_value(value[key])}
        return self.generate_value()

    def split_randomly(self, data):
        cuts = sorted(self.random.randint(0, len(data)) for _ in range(self.random.randrange(6)))
        return [data[a:b] for a, b in itertools.pairwise([0, *cuts, len(data)]) if a < b]

    def take_snapshot(self, roots, has_modes=True):
        """Map each path below `roots`, excluding the trash, to its mode and content."""
        entries = {}
        for path in sorted(path for root in roots for path in root.rglob("*")):
            if ".trash" in path.parts:
                continue
            content = (
                os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            )
            entries[str(path)] = (path.lstat().st_mode if has_modes else None, content)
        return entries

    def generate_change(self, roots):
        """Return the name and arguments of a file tool call."""
        existing_paths = [*self.take_snapshot(roots), *map(str, roots)]

        def choose_path():
            suffix = self.random.choice(["", "", "/a", "/n/b.txt"])
            return self.random.choice(existing_paths) + suffix

        text = self.generate_text(["a", "b\n", "가"], 5)
        mode = self.random.choice(["create", "overwrite", "append"])
        transfer = {"source": choose_path(), "destination": choose_path(), "overwrite": True}
        selection = {"pattern": "*", "rename": self.random.choice(["", "{ext}/{n}"])}
        calls = [
            ("fs_write", {"path": choose_path(), "content": text, "mode": mode}),
            ("fs_edit", {"path": choose_path(), "old": "a", "new": text, "all": True}),
            ("fs_mkdir", {"path": choose_path()}),
            ("fs_delete", {"path": choose_path()}),
            ("fs_delete", {"path": choose_path(), "pattern": "*.txt"}),
            ("fs_copy", transfer),
            ("fs_copy", transfer | selection),
            ("fs_move", transfer),
            ("fs_move", transfer | selection),
        ]
        return self.random.choice(calls)

    def reset_roots(self, roots, has_modes_and_symlinks):
        """Replace the content of each root with a small tree, which keeps snapshots fast."""
        for root in roots:
            for path in list(root.iterdir()):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            for name in ("a", "d/a", "d/b.txt", "d/e/c.txt"):
                path = self.write_file(root / name, self.generate_text(["a", "\r\n", "x"], 9))
                if has_modes_and_symlinks:
                    path.chmod(self.random.choice([0o600, 0o644, 0o755]))
                    path.parent.chmod(self.random.choice([0o700, 0o775, 0o1777]))
        if has_modes_and_symlinks:
            (roots[0] / "d/link").symlink_to("a")

    def assert_undo_restores_snapshots(self, roots, has_modes_and_symlinks):
        """Make random changes in `roots`, undo them in reverse, and compare after each undo.

        `roots` are existing directories, which this allows and empties. The daemon must be running.
        """
        self.run_cli("allow", *roots)
        take_snapshot = functools.partial(self.take_snapshot, roots, has_modes_and_symlinks)
        for _ in self.start_iterations(6):
            self.reset_roots(roots, has_modes_and_symlinks)
            changes = []
            for _ in range(40):
                before = take_snapshot()
                tool, arguments = self.generate_change(roots)
                result = self.call_tool(tool, **arguments)
                if match := re.search(r"change\W+(\d{8}-\d{6}-\w+)", result.text):
                    changes.append((match[1], before, (tool, arguments)))
                    self.outcomes[tool] += 1
                else:
                    self.assertEqual(take_snapshot(), before, (tool, arguments))
                    self.outcomes["unchanged"] += 1
            for change, before, call in reversed(changes):
                self.assert_call_succeeds("fs_undo", change=change)
                self.assertEqual(take_snapshot(), before, call)
        tools = ("fs_write", "fs_edit", "fs_mkdir", "fs_delete", "fs_copy", "fs_move")
        self.assert_outcomes_occurred("unchanged", *tools)


class PropertyTest(RandomizedTestCase):
    """Each test compares with a model or checks an invariant over all the outcomes it expects."""

    def test_http_framing(self):
        session = self.open_session()["Mcp-Session-Id"]
        for n in self.start_iterations(300):
            body = json.dumps({"jsonrpc": "2.0", "id": n, "method": "ping"}).encode()
            chunks = (
                b"".join(b"%X\r\n%b\r\n" % (len(x), x) for x in self.split_randomly(body))
                + b"0\r\n\r\n"
            )
            framing = [
                (f"content-LENGTH:\t{len(body)} ", body),
                ("Transfer-Encoding: Chunked", chunks),
            ]
            line, body = self.random.choice(framing)
            request = bytearray(self.build_request_head(f"Mcp-Session-Id: {session}", line) + body)
            self.assertEqual(
                self.send_raw(*self.split_randomly(request * 2)).count(b'"id":%d,"result"' % n), 2
            )
            index = self.random.randrange(len(request))
            request[index : index + self.random.randrange(3)] = self.generate_text(
                "\r\n\0 :0f-\xff", 3
            ).encode("latin-1")
            reply = self.send_raw(request)
            self.assertRegex(reply, rb"^(HTTP/1.1 [24]|$)")
            self.assertTrue(self.token.encode() in request or not reply.startswith(b"HTTP/1.1 2"))
            self.outcomes[reply[9:10]] += 1  # The first digit of the status code.
        self.assert_outcomes_occurred(b"2", b"4")

    def test_json_rpc_messages(self):
        self.add_upstream("up", "stateless")
        connection = self.open_connection()
        session = self.open_session("2025-03-26")
        methods = ["tools/call", "tools/list", "initialize", "notifications/cancelled"]
        for _ in self.start_iterations(1500):
            params = {
                "name": self.random.choice(["echo_safe", "up__do"]),
                "arguments": {"text": "x"},
            }
            params |= {"cursor": "0", "requestId": 1, "protocolVersion": STATELESS_VERSION}
            message, headers = build_stateless_request(
                self.random.choice(methods), params, progressToken=1
            )
            if self.random.random() < 0.5:
                message = message | {"params": params}
                headers = session
            reply = self.send_request(
                json.dumps(self.mutate_value(message)).encode(), headers, connection=connection
            )
            self.assertIn(reply.status, (200, 202, 400, 404))
            for item in reply.json if isinstance(reply.json, list) else filter(None, [reply.json]):
                self.assertEqual(len(item.keys() & {"result", "error"}), 1)
                self.outcomes["result" if "result" in item else "error"] += 1
        self.assert_outcomes_occurred("result", "error")

    def test_upstream_replies(self):
        self.add_upstream("up", "stateless", timeout=5)
        session = self.open_session("2025-03-26")
        result = {"content": [], "structuredContent": {}, "resultType": "complete", "_meta": {}}
        for _ in self.start_iterations(200):
            reply = self.random.choice([{"result": result}, {"error": {"code": 1, "message": "m"}}])
            reply = {key: self.mutate_value(value) for key, value in reply.items()}
            params = {"name": "up__do", "arguments": {"reply": reply}}
            for response in (
                self.send_rpc(session, "tools/call", params),
                self.send_request(*build_stateless_request("tools/call", params)),
            ):
                self.assertEqual(response.status, 200)
                if "error" in response.json:
                    self.outcomes["protocol error"] += 1
                    continue
                self.assertIsInstance(response.json["result"]["content"], list)
                is_error = response.json["result"].get("isError")
                self.outcomes["tool error" if is_error else "success"] += 1
        self.assert_outcomes_occurred("protocol error", "tool error", "success")

    def test_file_tool_arguments(self):
        self.write_file("a", "a\n")
        tools = [x for x in self.list_tools().values() if x["name"].startswith("fs_")]
        for _ in self.start_iterations(600):
            tool = self.random.choice(tools)
            schema = tool["inputSchema"]
            arguments = dict.fromkeys(schema.get("required", ()), "a")
            arguments[self.random.choice(list(schema["properties"]))] = self.generate_value()
            result = self.call_tool(tool["name"], **arguments)
            self.assertRegex(result.text, r"^(Error: |\{)")
            self.outcomes["rejected" if result.is_error else "accepted"] += 1
        self.assert_outcomes_occurred("accepted", "rejected")

    def test_admin_arguments(self):
        keys = ["id", "command", "args", "env", "job", "cwd", "servers", "allowedTools", "prefix"]
        actions = [
            x for x in sully_mcp.ADMIN_ACTIONS if x.startswith(("jobs", "profiles", "upstreams"))
        ]
        for _ in self.start_iterations(600):
            params = {key: self.generate_value() for key in self.random.sample(keys, 2)}
            action = self.random.choice(actions)
            if action == "profiles.upsert":  # Random values alone rarely form a valid profile.
                params = self.mutate_value({"id": "p", "command": "true", "args": []})
            request = {"action": action, "params": params}
            is_accepted = self.send_request(request, path="/admin/v1").json["ok"]
            self.outcomes[action, is_accepted] += 1
        self.assert_outcomes_occurred(("profiles.upsert", True), ("profiles.upsert", False))

    @skip_autostart
    def test_config_schema(self):
        self.run_cli("setup")
        config = self.read_config() | {"upstreams": {"a": {"command": "x", "env": {"A": "b"}}}}
        for _ in self.start_iterations(2000):
            try:
                checked = sully_mcp.validate_config(self.mutate_value(config))
            except sully_mcp.GatewayError:
                self.outcomes["rejected"] += 1
                continue
            self.outcomes["accepted"] += 1
            self.assertEqual(sully_mcp.validate_config(json.loads(json.dumps(checked))), checked)
            self.assertIn(checked["host"], ("127.0.0.1", "::1"))
        self.assert_outcomes_occurred("accepted", "rejected")

    @skip_autostart
    def test_event_stream_parsing(self):
        for _ in self.start_iterations(2000):
            events = [
                [f"x{self.generate_text('가 :a', 4)}" for _ in range(self.random.randint(1, 3))]
                for _ in range(3)
            ]
            lines = [y for x in events for y in (": c", "id: 1", *(f"data: {z}" for z in x), "")]
            line_ending = self.random.choice(["\n", "\r", "\r\n"])
            stream = "".join(line + line_ending for line in lines)
            parsed = sully_mcp.parse_event_stream(self.split_randomly(stream.encode()), {})
            self.assertEqual([x.decode().split("\n") for x in parsed], events)

    @skip_autostart
    def test_urls(self):
        fragments = [*"@:/#?[].\\ \t0%", "127.0.0.1", "localhost", "a.example", "::1"]
        fragments += ["10", "8765", "0x"]
        for _ in self.start_iterations(5000):
            scheme = self.random.choice(["http", "https"])
            url = f"{scheme}://{self.generate_text(fragments, 5)}"
            try:
                sully_mcp.check_upstream_url(url, 8765)
            except sully_mcp.GatewayError:
                self.outcomes[f"{scheme} rejected"] += 1
                continue
            self.outcomes[f"{scheme} accepted"] += 1
            parts = urllib.parse.urlsplit(url)
            self.assertIsNone(parts.username, url)
            self.assertEqual(parts.fragment, "", url)
            if scheme == "http":
                self.assertIn(parts.hostname, ("127.0.0.1", "::1"), url)
                self.assertNotEqual(parts.port, 8765, url)
            elif re.fullmatch(r"[\d.]+|.*:.*", parts.hostname):
                self.assertTrue(ipaddress.ip_address(parts.hostname).is_global, url)
        self.assert_outcomes_occurred(
            "http accepted", "http rejected", "https accepted", "https rejected"
        )

    def test_path_resolution(self):
        (self.temp_directory / "f").write_text("outside")
        (self.home / "f").write_text("outside")
        for name in ("f", "d/f"):
            self.write_file(name, "inside")
        for name, target in {
            "up": "..",
            "d/back": "..",
            "loop": "loop",
            "top": self.temp_directory,
        }.items():
            (self.root / name).symlink_to(target)
        chunks = ["..", ".", "", "d", "up", "back", "loop", "top", "sully", "home", "~", "none"]
        for _ in self.start_iterations(1000):
            path = "/".join([*self.random.choices(chunks, k=self.random.randrange(6)), "f"])
            result = self.call_tool("fs_read", path=path)
            self.assertNotEqual(result.payload, "outside", path)
            plain = self.root / path
            if path[0] != "~" and os.path.exists(plain) and plain.read_text() == "inside":
                self.assertEqual(result.payload, "inside", path)
                self.outcomes["inside"] += 1
            elif path[0] != "~" and os.path.exists(plain):
                self.assertTrue(result.is_error, path)
                self.outcomes["outside"] += 1
        self.assert_outcomes_occurred("inside", "outside")

    @skip_autostart
    def test_termux_arguments(self):
        rows = [x for x in sully_mcp.TERMUX_COMMANDS.values() if x.usage and x.grant != "shell"]
        special_words = ["a b", "$(x)", "*", "-", "--", "--act", "08", "/", "../x", "a\nb"]
        special_words += ["a", "1", "0", ""]
        for _ in self.start_iterations(4000):
            row = self.random.choice(rows)
            words = re.findall(r"-[\w-]+|[a-z]\w*", row.usage.partition(" # ")[0])
            args = self.random.choices(words + special_words, k=self.random.randrange(5))
            try:
                parsed_words = sully_mcp.parse_termux_arguments(row, args)
            except sully_mcp.GatewayError:
                self.outcomes["rejected"] += 1
                continue
            for word in parsed_words:
                is_free_text = word.kind in ("TEXT", *("FILE", "PATH", "NEWFILE"))
                is_literal = word.text in words or re.fullmatch(r"\w+", word.text)
                self.assertTrue(is_free_text or is_literal, (row.name, parsed_words))
                if word.text in args:
                    self.outcomes["free text accepted" if is_free_text else "literal accepted"] += 1
        self.assert_outcomes_occurred("rejected", "free text accepted", "literal accepted")

    def generate_file_text(self):
        return self.generate_text(["a", "b", "é", "한", "🙂", "\n"], 60)

    def test_paging_returns_whole_text(self):
        for _ in self.start_iterations(60):
            text = self.generate_file_text()
            codec = self.random.choice(["utf-8", "utf-16-be", "gb18030"])
            self.write_file("a", text.encode(codec))
            pages = self.read_pages(
                "fs_read", path="a", limit=self.random.randint(1, 40), encoding=codec
            )
            self.assertEqual("".join(pages), text)
            self.outcomes["one page" if len(pages) == 1 else "several pages"] += 1
        self.assert_outcomes_occurred("one page", "several pages")

    def test_search_matches_model(self):
        for _ in self.start_iterations(60):
            text = self.generate_file_text()
            self.write_file("a", text.replace("\n", "\r\n"))
            lines = enumerate(text.split("\n"), 1)
            expected = [f"a:{line_number}:{line}" for line_number, line in lines if "a" in line]
            actual = "\n".join(self.read_pages("fs_find", text="a", limit=2)).splitlines()
            self.assertEqual([line[:6] for line in actual], [line[:6] for line in expected])
            self.outcomes["match" if actual else "no match"] += 1
        self.assert_outcomes_occurred("match", "no match")

    def test_edit_matches_model(self):
        for _ in self.start_iterations(60):
            text = self.generate_file_text() + "\n"  # One CRLF determines the file's line ending.
            path = self.write_file("a", text.replace("\n", "\r\n"))
            old = self.generate_text("ab\n", 2) or "a"
            new = self.generate_text("ab\n", 3)
            result = self.call_tool("fs_edit", path="a", old=old, new=new, all=True)
            self.assertEqual(result.is_error, old not in text, result.text)
            expected = text.replace(old, new).replace("\n", "\r\n")
            self.assertEqual(path.read_bytes().decode(), expected)
            self.outcomes["rejected" if result.is_error else "edited"] += 1
        self.assert_outcomes_occurred("edited", "rejected")

    def create_two_roots(self):
        (self.temp_directory / "emulated").mkdir()
        return [self.root, self.temp_directory / "emulated"]

    def test_undo_restores_snapshot(self):
        self.assert_undo_restores_snapshots(self.create_two_roots(), has_modes_and_symlinks=True)

    @skip_autostart
    def test_undo_across_file_systems(self):
        self.start_daemon(TWO_FILE_SYSTEMS_PATCH)
        self.assert_undo_restores_snapshots(self.create_two_roots(), has_modes_and_symlinks=True)


class KillRecoveryTest(RandomizedTestCase):
    """Sends SIGKILL before each rename and each removal of a call."""

    grants = ("storage",)
    is_slow = True
    patch = (
        TWO_FILE_SYSTEMS_PATCH
        + """
def kill_at_countdown(function, countdown_file=os.path.expanduser("~/countdown")):
    def count_call(*args, **kwargs):
        if os.path.exists(countdown_file):
            if not (size := os.path.getsize(countdown_file)):
                os.unlink(countdown_file)
                os.kill(os.getpid(), signal.SIGKILL)
            os.truncate(countdown_file, size - 1)
        return function(*args, **kwargs)
    return count_call
os.replace = kill_at_countdown(os.replace)
os.remove = kill_at_countdown(os.remove)
"""
    )

    def assert_kills_recoverable(self, destination, kills_undo=False):
        roots = [self.root, self.create_shared_storage()]
        self.write_file("a.jpg", "moved")
        self.write_file("b.jpg", "replaced")
        expected = self.take_snapshot(roots)
        move = functools.partial(
            self.assert_call_succeeds,
            "fs_move",
            source="a.jpg",
            destination=destination,
            overwrite=True,
        )
        undo = functools.partial(self.call_tool, "fs_undo", change="last")
        for call_index in itertools.count():
            if kills_undo:
                move()
            (self.home / "countdown").write_bytes(bytes(call_index))
            with contextlib.suppress(ConnectionError):
                (undo if kills_undo else move)()
                break
            self.restart_daemon()
            result = undo()
            self.assertEqual(self.take_snapshot(roots), expected, (call_index, result.text))
        self.assertGreater(call_index, 2)

    def test_cross_device_move_recoverable(self):
        self.assert_kills_recoverable("~/storage/shared/a.jpg")

    def test_case_only_rename_recoverable(self):
        self.assert_kills_recoverable("A.JPG")

    def test_undo_recoverable(self):
        self.assert_kills_recoverable("b.jpg", kills_undo=True)


class EnduranceTest(GatewayTestCase):
    grants = ("shell",)
    is_slow = True

    def test_random_kills_corrupt_nothing(self):
        generator = random.Random(9)
        versions = [letter * 400_000 for letter in "ab"]
        for name in ("written", "edited", "here/moved"):
            self.write_file(name, versions[0])
        steps = [
            lambda n: self.call_tool(
                "fs_write", path="written", content=versions[n % 2], mode="overwrite"
            ),
            lambda n: self.call_tool(
                "fs_edit", path="edited", old="ab"[n % 2], new="ba"[n % 2], all=True
            ),
            lambda n: self.call_tool(
                "fs_move", source=("here", "there")[n % 2], destination=("there", "here")[n % 2]
            ),
            lambda n: self.call_tool(
                "fs_copy", source="written", destination="copied", overwrite=True
            ),
            lambda n: self.call_admin(
                "profiles.upsert", id="p", command="true", args=[str(n)] * 500
            ),
            lambda n: self.call_tool("shell_exec", command="echo a; sleep 0.02", wait=n % 2),
        ]

        def repeat_step(step):
            with contextlib.suppress(OSError, http.client.HTTPException):
                for n in itertools.count():
                    step(n)

        for _ in range(200 if SOAK else 20):
            threading.Timer(
                generator.uniform(0.005, 0.08), os.kill, (self.pid, signal.SIGKILL)
            ).start()
            map_in_parallel(repeat_step, steps)
            self.start_daemon()
            paths = [x for x in self.root.rglob("*") if x.is_file() and x.name != ".gitignore"]
            files = {x.name: True for x in paths}
            self.assertEqual([x for x in paths if x.read_text() not in versions], [])
            self.assertLessEqual({"written", "edited"}, set(self.list_names()))
            self.assertEqual(
                files | {"copied": True},
                dict.fromkeys(["written", "edited", "moved", "copied"], True),
            )
            self.assertEqual(self.call_admin("status")["runningJobs"], 0)
            self.assertEqual(self.list_child_pids(), [])
            self.assertEqual(list(self.root.rglob(".sully*")), [])
            shutil.rmtree(self.root / ".trash", ignore_errors=True)

    def test_load_with_unauthenticated_connections(self):
        self.add_upstream("up")
        self.call_admin("profiles.upsert", id="say", command="printf", args=["%s"], allowArgs=True)
        load_finished = threading.Event()
        call_count = 1_024_000 if SOAK else 12_800

        def hold_unauthenticated_connections():
            socks = [socket.create_connection(("127.0.0.1", self.port)) for _ in range(500)]
            while not load_finished.wait(0.5):
                for index in range(0, 500, 2):
                    try:
                        socks[index].send(b"G")
                    except OSError:
                        socks[index].close()
                        socks[index] = socket.create_connection(("127.0.0.1", self.port))
            for sock in socks:
                sock.close()

        def run_client(client_index, count):
            connection = self.open_connection()
            session = self.open_session()
            self.write_file(f"{client_index}.txt", f"file {client_index}")
            for n in range(count):
                own_value = f"{client_index}-{n}"
                name, arguments, expected = [
                    ("echo_safe", {"text": own_value}, own_value),
                    ("fs_read", {"path": f"{client_index}.txt"}, f"\nfile {client_index}"),
                    ("up__do", {"mine": own_value}, f'"{own_value}"'),
                    (
                        "fs_write",
                        {"path": f"{client_index}.out", "content": own_value, "mode": "overwrite"},
                        f"{client_index}.out",
                    ),
                    ("profile_say", {"args": [own_value]}, f"\n{own_value}"),
                ][(n + client_index) % 3 if n % 50 else 3 + n // 50 % 2]
                message, headers = build_stateless_request(
                    "tools/call", {"name": name, "arguments": arguments}, n
                )
                if client_index % 2:
                    del message["params"]["_meta"]
                reply = self.send_request(
                    message, session if client_index % 2 else headers, connection=connection
                ).json
                text = ToolResult(reply["result"]).text
                self.assertEqual(reply["id"], n)
                self.assertTrue(expected in text or "8 jobs are running" in text, text)
                if n % 100 == 0:
                    self.call_admin("status")
            connection.close()

        def measure_idle_usage():
            """Return the resident KiB, file descriptor count and child process count."""
            wait_until(lambda: self.read_process_status("Threads") < 20, 20)
            return (
                self.read_process_status("VmRSS"),
                len(os.listdir(f"/proc/{self.pid}/fd")),
                len(self.list_child_pids()),
            )

        def apply_load(count):
            load_finished.clear()
            with concurrent.futures.ThreadPoolExecutor() as pool:
                holder = pool.submit(hold_unauthenticated_connections)
                try:
                    map_in_parallel(lambda index: run_client(index, count // 64), range(64))
                finally:
                    load_finished.set()
                holder.result()
            return measure_idle_usage()

        warm_memory, warm_fd_count, warm_child_count = apply_load(call_count // 4)
        memory, _, child_count = apply_load(call_count * 3 // 4)
        disk_bytes = sum(x.stat().st_size for x in self.data_directory.rglob("*") if x.is_file())
        self.assertLess(memory - warm_memory, 6000)
        wait_until(lambda: measure_idle_usage()[1] <= warm_fd_count)
        self.assertEqual(child_count, warm_child_count)
        self.assertLess(disk_bytes, 6 * MIB)
        self.assertNotIn("internal error", (self.data_directory / "daemon.log").read_text())


if __name__ == "__main__":
    unittest.main()
