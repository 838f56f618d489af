"""Each installation method, and the project's tests, in the Termux-like sandbox."""

import os
import re
import shutil
import subprocess

from harness import PROJECT_DIRECTORY, PYTHON, TOOLS_DIRECTORY
from sandbox import TERMUX_FILES, TERMUX_HOME, SandboxTestCase

STUB_TEST_MODULE = """\
import unittest

class ImportTest(unittest.TestCase):
    def test_module_imports(self):
        import sully_mcp
"""


class InstallationTestCase(SandboxTestCase):
    def assert_tools_work(self):
        self.call_tool("fs_write", path="a.txt", content="Hello")
        self.call_tool("fs_edit", path="a.txt", old="Hello", new="Hi")
        self.run_cli("allow", "shell")
        result = self.call_tool("shell_exec", command='cat a.txt; echo " from $PWD"')
        self.assertIn(f"Hi from {TERMUX_HOME}/sully", result.payload)


class QuickStartTest(InstallationTestCase):
    python_version = "3.14"

    def test_readme_commands_work(self):
        downloads = self.files_directory / "shared/Download"
        downloads.mkdir(parents=True)
        shutil.copy(PROJECT_DIRECTORY / "sully_mcp.py", downloads)
        (self.home / "storage").mkdir()
        (self.home / "storage/shared").symlink_to(f"{TERMUX_FILES}/shared")
        (self.home / "storage/downloads").symlink_to(f"{TERMUX_FILES}/shared/Download")
        pkg_stub = self.bin_directory / "pkg"
        pkg_stub.write_text(f"#!{TERMUX_FILES}/usr/bin/sh\n")
        pkg_stub.chmod(0o755)
        self.start_sandbox()
        self.assertIn(f"Python {self.python_version}.", self.run_shell("python --version"))

        readme = (PROJECT_DIRECTORY / "README.md").read_text()
        output = self.run_shell(re.search(r"(?s)## Quick start.*?```sh\n(.*?)```", readme)[1])
        url = re.search(r"http://127\.0\.0\.1:\d+/mcp", output)[0]
        token = re.search(r"[0-9a-f]{64}", output)[0]
        self.assertEqual(self.get_http_status(url, token), 200)
        self.assert_tools_work()
        self.run_cli("doctor")

        (downloads / "Bill.PDF").write_text("42")
        output = self.run_shell(re.search(r"(?s)## First steps.*?```sh\n(.*?)```", readme)[1])
        self.assertIn("/pdf/Bill.PDF", output)
        self.assertCountEqual(
            downloads.iterdir(), [downloads / "Bill.PDF", downloads / "sully_mcp.py"]
        )


class LatestPythonQuickStartTest(QuickStartTest):
    python_prefix = TOOLS_DIRECTORY / "latest"
    python_version = (PROJECT_DIRECTORY / ".python-version").read_text().strip()


class ProjectSuiteTest(SandboxTestCase):
    def test_suite_passes_without_skips(self):
        names = [path.name for path in PROJECT_DIRECTORY.iterdir() if path.is_file()]
        self.copy_project_files(*names)
        self.install_programs("openssl", "make", "git")
        self.start_sandbox()
        self.assertRegex(self.run_shell("python -m unittest 2>&1"), r"\nOK\n$")


class InstallerTest(InstallationTestCase):
    cli_command = "sully-mcp"

    def setUp(self):
        super().setUp()
        self.clone = self.files_directory / "clone"
        subprocess.run(["git", "clone", "-q", PROJECT_DIRECTORY.as_uri(), self.clone], check=True)
        self.start_sandbox()

    def build_release(self):
        """Run `make release` in the clone, and return the install command."""
        # `make release` runs the tests, which take minutes and run elsewhere in CI.
        (self.clone / "test_sully_mcp.py").write_text(STUB_TEST_MODULE)
        key = subprocess.check_output(["openssl", "genpkey", "-algorithm", "ed25519"], text=True)
        env = os.environ | {"MCP_RELEASE_ED25519_PRIVATE_KEY": key}
        version = self.run_shell("python ../clone/sully_mcp.py --version").split()[-1]
        argv = ["make", "release", f"VERSION={version}", f"PYTHON={PYTHON}"]
        argv.append(f"URL=file://{TERMUX_FILES}/clone/dist")
        completed = subprocess.run(argv, cwd=self.clone, env=env, capture_output=True, text=True)
        self.assertEqual(completed.returncode, 0, completed.stdout + completed.stderr)
        return (self.clone / "dist/install-command.txt").read_text().strip()

    def assert_install_lifecycle(self, install_command):
        self.run_shell(install_command)
        self.run_cli("start", "--port", "0")
        self.assert_tools_work()
        self.run_cli("uninstall", "--yes")
        self.run_shell("rm sully/a.txt; rm -r sully/.trash")
        self.assertEqual([path for path in self.home.rglob("*") if not path.is_dir()], [])

    def test_release_requires_openssl(self):
        error = self.run_shell(self.build_release(), expect_failure=True)
        self.assertIn("pkg install openssl-tool", error)

    def test_install_from_release(self):
        self.install_programs("openssl")
        self.assert_install_lifecycle(self.build_release())

    def test_install_from_clone(self):
        self.assert_install_lifecycle("sh ../clone/install-local.sh --boot")
