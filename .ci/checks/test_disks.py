"""Full disks, read-only directories and cross-device changes, on real mounts in the sandbox."""

import errno
import json
import os
import shlex
import subprocess

from sandbox import TERMUX_HOME, SandboxTestCase

MIB = 1024 * 1024
# Prints {path: [mode, content]} for all entries below its arguments, excluding the trash.
SNAPSHOT_SCRIPT = """
import json, pathlib, sys
entries = {}
for directory in sys.argv[1:]:
    for path in pathlib.Path(directory).rglob("*"):
        if ".trash" not in path.parts:
            content = path.read_text() if path.is_file() else None
            entries[str(path)] = [f"{path.lstat().st_mode:o}", content]
print(json.dumps(entries))
"""


def build_tmpfs_options(path, size_bytes=8 * MIB):
    return ["--size", str(size_bytes), "--tmpfs", path]


class FullDiskTest(SandboxTestCase):
    """As on a phone, the config, the data directory and a root share one file system."""

    def setUp(self):
        super().setUp()
        self.copy_project_files("sully_mcp.py")
        env = {"XDG_CONFIG_HOME": "/disk/config", "XDG_DATA_HOME": "/disk/data"}
        self.start_sandbox(*build_tmpfs_options("/disk"), **env)
        self.run_shell("mkdir /disk/root; echo old >/disk/root/note")
        self.run_shell(f"head -c {3 * MIB} /dev/urandom >video; cp video /disk/root")
        self.run_cli("start", "--port", "0")
        self.run_cli("allow", "purge", "shell", "/disk/root")

    def get_free_bytes(self):
        block_count, block_size = self.run_shell("stat -f -c '%a %S' /disk").split()
        return int(block_count) * int(block_size)

    def fill_disk(self):
        self.run_shell("cat /dev/zero >>/disk/filler", expect_failure=True)
        self.assertEqual(self.get_free_bytes(), 0)

    def test_delete_is_undoable(self):
        self.fill_disk()
        change = self.call_tool("fs_delete", path="/disk/root/video").metadata["change"]
        self.run_shell("test ! -e /disk/root/video")
        self.call_tool("fs_undo", change=change)
        expected = self.run_shell("sha256sum <video")
        self.assertEqual(self.run_shell("sha256sum </disk/root/video"), expected)

    def test_delete_without_reserve_keeps_data(self):
        reserve = "/disk/data/sully-mcp/reserve"
        self.run_shell(f"test -s {reserve}; truncate -s 0 {reserve}")
        self.fill_disk()
        # Whether the call succeeds or fails, the file must remain in the root or its trash.
        arguments = shlex.quote(json.dumps({"path": "/disk/root/video"}))
        self.run_shell(f"{self.cli_command} call fs_delete {arguments} || true")
        self.assertGreaterEqual(int(self.run_shell("du -sb /disk/root").split()[0]), 3 * MIB)

    def test_purge_frees_space(self):
        self.call_tool("fs_delete", path="/disk/root/video")
        self.fill_disk()
        self.call_tool("fs_delete", path="/disk/root/.trash")
        self.assertGreater(self.get_free_bytes(), 2 * MIB)
        self.call_tool("fs_write", path="/disk/root/new", content="new")

    def test_purge_works_after_delete_used_reserve(self):
        self.fill_disk()
        self.call_tool("fs_delete", path="/disk/root/video")
        self.call_tool("fs_delete", path="/disk/root/.trash")
        self.assertGreater(self.get_free_bytes(), 2 * MIB)

    def fill_disk_after_delete(self, is_running):
        self.call_tool("fs_delete", path="/disk/root/video")
        if not is_running:
            self.run_cli("stop")
        self.fill_disk()

    def assert_trash_is_listed(self):
        self.assertRegex(self.run_cli("trash"), r"/disk/root/\.trash holds 3(\.\d)? Mi?B")

    def assert_emptying_frees_space(self):
        self.run_cli("trash", "--empty")
        self.assertGreater(self.get_free_bytes(), 2 * MIB)
        self.assertNotIn("video", self.run_shell("ls -AR /disk/root"))

    def test_trash_lists_while_running(self):
        self.fill_disk_after_delete(is_running=True)
        self.assert_trash_is_listed()

    def test_trash_lists_while_stopped(self):
        self.fill_disk_after_delete(is_running=False)
        self.assert_trash_is_listed()

    def test_trash_empties_while_running(self):
        self.fill_disk_after_delete(is_running=True)
        self.assert_emptying_frees_space()

    def test_trash_empties_while_stopped(self):
        self.fill_disk_after_delete(is_running=False)
        self.assert_emptying_frees_space()

    def test_shell_frees_space(self):
        self.fill_disk()
        result = self.call_tool("shell_exec", command="rm /disk/root/video")
        self.assertEqual(result.metadata["exit_code"], 0)
        self.assertGreater(self.get_free_bytes(), 2 * MIB)

    def test_deny_persists(self):
        self.fill_disk()
        self.run_cli("deny", "shell")
        self.assertIn("allow shell", self.assert_call_fails("shell_exec", command="true"))
        self.run_cli("restart")
        self.assertIn("allow shell", self.assert_call_fails("shell_exec", command="true"))

    def test_allow_takes_effect(self):
        self.run_cli("deny", "shell")
        self.fill_disk()
        self.run_cli("allow", "shell")
        self.assertEqual(self.call_tool("shell_exec", command="true").metadata["exit_code"], 0)

    def test_revoke_replaces_token(self):
        old = json.loads(self.run_cli("pair"))
        self.assertEqual(self.get_http_status(old["url"], old["mcpToken"]), 200)
        self.fill_disk()
        self.call_admin("pair.revoke")
        new = json.loads(self.run_cli("pair"))
        self.assertEqual(self.get_http_status(old["url"], old["mcpToken"]), 401)
        self.assertEqual(self.get_http_status(new["url"], new["mcpToken"]), 200)

    def test_doctor_reports_full_disk(self):
        self.assertTrue(self.call_admin("doctor")["healthy"])
        self.fill_disk()
        self.assertFalse(self.call_admin("doctor")["healthy"])
        self.run_cli("doctor", expect_failure=True)

    def test_failed_move_changes_nothing(self):
        self.run_shell(f"head -c {6 * MIB} /dev/zero >sully/large")
        self.fill_disk()
        error = self.assert_call_fails("fs_move", source="large", destination="/disk/root/large")
        self.assertIn(os.strerror(errno.ENOSPC), error)
        self.assertEqual(self.run_shell("wc -c <sully/large"), f"{6 * MIB}\n")
        self.assertEqual(self.run_shell("ls -A -I .trash /disk/root").split(), ["note", "video"])

    def test_failed_write_changes_nothing(self):
        arguments = {"path": "/disk/root/note", "content": "x" * 9999}
        for mode in ("overwrite", "append"):
            self.fill_disk()
            error = self.assert_call_fails("fs_write", mode=mode, **arguments)
            self.assertIn(os.strerror(errno.ENOSPC), error)
            self.assertEqual(self.run_shell("cat /disk/root/note"), "old\n")
        self.assertEqual(self.run_shell("ls -A -I .trash /disk/root").split(), ["note", "video"])

    def test_job_that_fills_disk_is_terminated(self):
        self.assert_call_fails("shell_exec", command="touch started; yes")
        self.run_shell("test -e sully/started")
        self.assertEqual(self.call_admin("status")["runningJobs"], 0)

    def test_restart_succeeds(self):
        self.assert_call_fails("shell_exec", command="yes")  # leaves an incomplete job record
        self.fill_disk()
        self.run_cli("restart")
        self.assertEqual(self.call_tool("echo_safe", text="ok").text.strip(), "ok")


class CrossDeviceTest(SandboxTestCase):
    """The root /card is a separate file system, and the root ~/sully contains a mount point."""

    def setUp(self):
        super().setUp()
        self.copy_project_files("sully_mcp.py")
        mount_point = f"{TERMUX_HOME}/sully/mounted"
        self.start_sandbox(*build_tmpfs_options("/card"), *build_tmpfs_options(mount_point))
        devices = self.run_shell("stat -c %d sully /card sully/mounted").split()
        self.assertEqual(len(set(devices)), 3)

        self.run_shell("mkdir -p sully/album/empty; chmod 750 sully/album")
        for path in ("sully/a", "sully/b", "sully/album/c", "/card/d", "sully/mounted/e"):
            self.run_shell(f"echo {path} >{path}")
        self.run_shell("chmod 751 sully/a; chmod 640 /card/d sully/mounted/e")
        self.run_cli("start", "--port", "0")
        self.run_cli("allow", "/card")
        self.history = []

    def take_snapshot(self):
        argv = ["python", "-c", SNAPSHOT_SCRIPT, "sully", "/card"]
        return json.loads(self.run_shell(shlex.join(argv)))

    def apply_change(self, tool, /, **arguments):
        """Record the change and the prior state in `history`, and return the new snapshot."""
        before = self.take_snapshot()
        self.history.append((self.call_tool(tool, **arguments).metadata["change"], before))
        return self.take_snapshot()

    def assert_history_is_undoable(self):
        self.run_cli("restart")
        for change, before in reversed(self.history):
            self.call_tool("fs_undo", change=change)
            self.assertEqual(self.take_snapshot(), before)

    def test_undo_between_roots(self):
        files = self.apply_change("fs_move", source="a", destination="/card/a")
        self.assertEqual(files["/card/a"], ["100751", "sully/a\n"])
        self.assertNotIn("sully/a", files)

        files = self.apply_change("fs_move", source="b", destination="/card/d", overwrite=True)
        self.assertEqual(files["/card/d"][1], "sully/b\n")

        files = self.apply_change("fs_write", path="/card/a", content="new\n", mode="overwrite")
        self.assertEqual(files["/card/a"], ["100751", "new\n"])

        files = self.apply_change(
            "fs_copy", source="/card/a", destination="album/c", overwrite=True
        )
        self.assertEqual(files["sully/album/c"][1], "new\n")

        files = self.apply_change("fs_move", source="album", destination="/card/album")
        self.assertIn("/card/album/empty", files)
        self.assertNotIn("sully/album", files)
        self.assert_history_is_undoable()

    def test_undo_below_mount_point(self):
        files = self.apply_change("fs_edit", path="mounted/e", old="sully", new="edited")
        self.assertEqual(files["sully/mounted/e"], ["100640", "edited/mounted/e\n"])

        files = self.apply_change("fs_move", source="a", destination="mounted/e", overwrite=True)
        self.assertEqual(files["sully/mounted/e"][1], "sully/a\n")

        files = self.apply_change("fs_delete", path="mounted/e")
        self.assertNotIn("sully/mounted/e", files)
        self.assert_history_is_undoable()

    def test_read_only_directory_rejects_changes(self):
        self.run_shell("chmod 555 sully/album")
        self.addCleanup(self.run_shell, "chmod 755 sully/album")
        before = self.take_snapshot()
        errors = [
            self.assert_call_fails("fs_edit", path="album/c", old="sully", new="edited"),
            self.assert_call_fails("fs_move", source="/card/d", destination="album/d"),
            self.assert_call_fails("fs_move", source="album/c", destination="/card/c"),
        ]
        for error in errors:
            self.assertIn(os.strerror(errno.EACCES), error)
        self.assertEqual(self.take_snapshot(), before)


class FullVolumeTest(SandboxTestCase):
    """The root /card is a full ext4 volume. Unlike tmpfs, it needs a block for a new directory."""

    def test_delete_names_remedy(self):
        image = self.files_directory / "card.img"
        mount_point = self.files_directory / "card"
        mount_point.mkdir()
        image.touch()
        subprocess.run(["mkfs.ext4", "-q", "-m0", "-b1024", image, "4M"], check=True)
        subprocess.run(["mount", "-o", "loop", image, mount_point], check=True)
        self.addCleanup(subprocess.run, ["umount", "--lazy", mount_point], check=True)
        self.copy_project_files("sully_mcp.py")
        self.start_sandbox("--bind", mount_point, "/card")
        self.run_cli("start", "--port", "0")
        self.run_cli("allow", "/card")
        self.run_shell("echo old >/card/note; cat /dev/zero >/card/filler", expect_failure=True)
        self.run_shell("sync -f /card; i=0; while mkdir /card/$i; do i=$((i + 1)); done")

        error = self.assert_call_fails("fs_delete", path="/card/note")
        self.assertIn("the owner must remove a file there directly", error)
        self.assertEqual(self.run_shell("cat /card/note"), "old\n")


class LargeFileTest(SandboxTestCase):
    def setUp(self):
        super().setUp()
        self.copy_project_files("sully_mcp.py")
        self.start_sandbox(*build_tmpfs_options("/disk", 100 * MIB))
        self.run_cli("start", "--port", "0")
        self.run_cli("allow", "/disk")

    def test_overwriting_move_undo_needs_no_copy(self):
        self.run_shell(f"for name in a b c; do head -c {28 * MIB} /dev/urandom >/disk/$name; done")
        expected = self.run_shell("sha256sum /disk/*")  # 16 MiB are free, too few for a copy
        self.call_tool("fs_move", source="/disk/a", destination="/disk/b", overwrite=True)
        self.call_tool("fs_undo", change="last")
        self.assertEqual(self.run_shell("sha256sum /disk/*"), expected)

    def test_unmatched_edit_bounds_memory(self):
        # One character outside the BMP makes Python store 4 bytes for each character.
        self.run_shell(f"yes 'a line of text \U0001f642' | head -n {15 * MIB // 20} >/disk/text")
        error = self.assert_call_fails("fs_edit", path="/disk/text", old="absent\ntext", new="x")
        self.assertIn("old was not found", error)
        peak_line = self.run_shell(f"grep VmHWM /proc/{self.call_admin('status')['pid']}/status")
        self.assertLess(int(peak_line.split()[1]) * 1024, 48 * MIB)
