"""A sandbox with the file system layout of a fresh Termux.

It has no /tmp, /bin, /usr/bin, /etc or os.link, and runs as an unprivileged user. It is still Linux
with glibc, so it detects wrong paths, shebangs and missing programs, but nothing Android-specific.
"""

import json
import re
import shlex
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from harness import (
    DRIVERS_DIRECTORY,
    PROJECT_DIRECTORY,
    TOOLS_DIRECTORY,
    JsonLinesProcess,
    ToolResult,
)

TERMUX_FILES = "/data/data/com.termux/files"
TERMUX_HOME = f"{TERMUX_FILES}/home"
BASE_PROGRAMS = ["bash", "dash", "curl", "tar", "gzip", "grep", "sed", "setsid"]
BASE_ENV = {
    "HOME": TERMUX_HOME,
    "PREFIX": f"{TERMUX_FILES}/usr",
    "PATH": f"{TERMUX_FILES}/usr/bin",
    "TMPDIR": f"{TERMUX_FILES}/usr/tmp",
    "PYTHONPATH": f"{TERMUX_FILES}/usr/site",
}
# Removes the functions that Python lacks on Android.
SITECUSTOMIZE = "import os\ndel os.link\nvars(os).pop('pidfd_open', None)\n"


class SandboxTestCase(unittest.TestCase):
    """`files_directory` and `home` are the host paths of TERMUX_FILES and TERMUX_HOME."""

    maxDiff = None
    python_prefix = TOOLS_DIRECTORY / "termux"
    cli_command = "python sully_mcp.py"

    def setUp(self):
        self.files_directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.home = self.files_directory / "home"
        self.bin_directory = self.files_directory / "usr/bin"
        for directory in ("home", "usr/bin", "usr/tmp", "usr/site"):
            (self.files_directory / directory).mkdir(parents=True)

        coreutils = subprocess.check_output(["dpkg", "-L", "coreutils"], text=True)
        self.install_programs(*BASE_PROGRAMS, *re.findall(r"(?m)^(?:/usr)?/bin/(.+)", coreutils))
        python = self.python_prefix / "bin/python3"
        for name, target in {"sh": "dash", "python": python, "python3": python}.items():
            (self.bin_directory / name).symlink_to(target)
        (self.files_directory / "usr/site/sitecustomize.py").write_text(SITECUSTOMIZE)

    def install_programs(self, *names):
        for name in names:
            shutil.copy(shutil.which(name, path="/usr/bin:/bin"), self.bin_directory)

    def copy_project_files(self, *names):
        for name in names:
            shutil.copy(PROJECT_DIRECTORY / name, self.home)

    def start_sandbox(self, *mount_options, **env):
        """Start bwrap with extra options and variables. Its processes end with the test."""
        argv = ["bwrap", "--unshare-all", "--die-with-parent", "--uid", "10234", "--gid", "10234"]
        argv += ["--ro-bind", "/usr/lib", "/usr/lib", "--symlink", "usr/lib", "/lib"]
        argv += ["--ro-bind-try", "/lib64", "/lib64", "--proc", "/proc", "--dev", "/dev"]
        argv += ["--ro-bind", self.python_prefix, self.python_prefix]
        argv += ["--bind", self.files_directory, TERMUX_FILES, *mount_options]
        argv += ["--remount-ro", "/", "--chdir", TERMUX_HOME, "--clearenv"]
        for name, value in (BASE_ENV | env).items():
            argv += ["--setenv", name, value]
        argv += ["python", "-c", (DRIVERS_DIRECTORY / "command_runner.py").read_text()]
        self.command_runner = self.enterContext(JsonLinesProcess(argv))

    def run_shell(self, command, expect_failure=False):
        """Return the stdout of `sh -ec command`, followed by its stderr if `expect_failure`."""
        exit_code, stdout, stderr = self.command_runner.exchange_message(command)
        message = f"{command[:200]} exited with {exit_code}:\n{stdout}{stderr}"
        self.assertEqual(exit_code != 0, expect_failure, message)
        return stdout + stderr if expect_failure else stdout

    def run_cli(self, *args, expect_failure=False):
        return self.run_shell(f"{self.cli_command} {shlex.join(args)}", expect_failure)

    def call_admin(self, action):
        return json.loads(self.run_cli("admin", action))["result"]

    def call_tool(self, tool, /, **arguments):
        """Return the ToolResult of a call that must succeed."""
        text = self.run_cli("call", tool, json.dumps(arguments))
        return ToolResult({"content": [{"type": "text", "text": text}]})

    def assert_call_fails(self, tool, /, **arguments):
        """Return the error text."""
        return self.run_cli("call", tool, json.dumps(arguments), expect_failure=True)

    def get_http_status(self, url, token):
        """Return the status code of an `initialize` request."""
        message = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {}}
        argv = ["curl", "-s", "-o", "/dev/null", "-w", "%{http_code}"]
        argv += ["--json", json.dumps(message), "-H", f"Authorization: Bearer {token}", url]
        return int(self.run_shell(shlex.join(argv)))
