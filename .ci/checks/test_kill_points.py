"""SIGKILL before each state-changing system call of a change, an undo or a recovery.

A first run under strace lists those calls. Each later run injects SIGKILL on entry to one of them.
"""

import collections
import os
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

import harness  # noqa: F401 (puts the project on sys.path)

from test_sully_mcp import GatewayTestCase, remove_tree
from test_sully_mcp import load_tests as load_tests  # runs the tests in parallel

SYSCALL_PATTERN = "/^(open|creat|p?write|rename|mkdir|rmdir|unlink|(sym)?link|f?chmod|f?truncate"
SYSCALL_PATTERN += "|utime|sendfile|copy_file_range|fallocate)"
FILE_MODES = {"a.txt": 0o600, "b.txt": 0o755, "c.jpg": 0o644, "tree/d": 0o640, "tree/sub/e": 0o700}
MIN_KILL_POINT_COUNT = 4
MAX_ATTEMPT_COUNT = 8
STRACE = shutil.which("strace")  # the gateway's PATH lacks it

# A path that starts with `{other}` is on a second file system.
CHANGES = {
    "create": ("fs_write", {"path": "new/sub/f.txt", "content": "new"}),
    "overwrite": ("fs_write", {"path": "a.txt", "content": "new", "mode": "overwrite"}),
    "append": ("fs_write", {"path": "a.txt", "content": "new", "mode": "append"}),
    "edit": ("fs_edit", {"path": "b.txt", "old": "b.txt", "new": "new"}),
    "file_copy": ("fs_copy", {"source": "a.txt", "destination": "f.txt"}),
    "tree_copy": ("fs_copy", {"source": "tree", "destination": "copy"}),
    "move": ("fs_move", {"source": "a.txt", "destination": "tree/f.txt"}),
    "overwriting_move": ("fs_move", {"source": "a.txt", "destination": "b.txt", "overwrite": True}),
    "case_rename": ("fs_move", {"source": "a.txt", "destination": "A.TXT"}),
    "cross_device_file_move": ("fs_move", {"source": "a.txt", "destination": "{other}/f.txt"}),
    "cross_device_tree_move": ("fs_move", {"source": "tree", "destination": "{other}/moved"}),
    "cross_device_overwrite": (
        "fs_move",
        {"source": "a.txt", "destination": "{other}/b.txt", "overwrite": True},
    ),
    "delete": ("fs_delete", {"path": "tree/sub"}),
    "bulk_move": (
        "fs_move",
        {"source": ".", "destination": ".", "pattern": "*.*", "rename": "{ext}/{name}"},
    ),
}


class KillPoint(NamedTuple):
    syscall: str
    ordinal: int  # among one thread's calls of `syscall`, as strace's `when` counts them
    line: str


def parse_kill_points(trace):
    """Return the calls in the strace output `trace` that changed a file, or were killed."""
    counts = collections.Counter()
    opened_paths = set()
    points = []
    for match in re.finditer(r"(?m)^(\d+) +(\w+)\((.*)", trace):
        line, thread_id, syscall, rest = match[0], *match.groups()
        counts[thread_id, syscall] += 1
        if syscall.startswith("open") and not re.search("O_EXCL|O_TRUNC", rest):
            path = rest.split('"')[1]
            # Of the files opened for appending, only a journal is new, and only the first time.
            if "O_CREAT" not in rest or "/pending/" not in path or path in opened_paths:
                continue
            opened_paths.add(path)
        is_stream_write = "write" in syscall and not re.match(r"\d+</", rest)
        if not (is_stream_write or re.search(r"\) += -1 E", rest)):
            points.append(KillPoint(syscall, counts[thread_id, syscall], line))
    return points


def is_killed(point, trace):
    return "killed by SIGKILL" in trace and point.line.endswith(("= ?", "<unfinished ...>"))


class KillPointTestCase(GatewayTestCase):
    maxDiff = None

    def setUp(self):
        super().setUp()
        self.other_root = self.temp_directory / "card"
        self.other_root.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", self.other_root], check=True)
        self.addCleanup(subprocess.run, ["umount", "--lazy", self.other_root], check=True)
        self.run_cli("allow", self.other_root)
        self.trace_file = self.temp_directory / "trace"

    def take_snapshot(self):
        entries = {}
        for path in [*self.root.rglob("*"), *self.other_root.rglob("*")]:
            if ".trash" not in path.parts:
                metadata = path.lstat()
                file_fields = (path.read_bytes(), metadata.st_mtime_ns) if path.is_file() else ()
                entries[str(path)] = (f"{metadata.st_mode:o}", *file_fields)
        return entries

    def reset_roots(self):
        for root in (self.root, self.other_root):
            for path in root.iterdir():
                remove_tree(path) if path.is_dir() else path.unlink()
            for index, (name, mode) in enumerate(FILE_MODES.items()):
                path = self.write_file(root / name, f"{root / name}\n")
                path.chmod(mode)
                os.utime(path, ns=(0, 1_600_000_000_123_456_789 + index * 10**9))
            (root / "tree/sub").chmod(0o750)
        self.expected_snapshot = self.take_snapshot()

    def prepare_call(self, kind, is_undo):
        """Reset the roots, and return the tool and the arguments of the call to be killed."""
        tool, arguments = CHANGES[kind]
        if "destination" in arguments:
            destination = arguments["destination"].format(other=self.other_root)
            arguments = arguments | {"destination": destination}
        # A first call imports codecs and fills caches, which would shift the ordinals.
        self.reset_roots()
        self.assert_call_succeeds(tool, **arguments)
        self.assert_call_succeeds("fs_undo", change="last")
        self.reset_roots()
        if not is_undo:
            return tool, arguments
        change = self.assert_call_succeeds(tool, **arguments).metadata["change"]
        return "fs_undo", {"change": change}

    def build_strace_command(self, point):
        argv = [STRACE, "-f", "-y", "-o", self.trace_file, "-e", f"trace={SYSCALL_PATTERN}"]
        injection = point and ["-e", f"inject={point.syscall}:signal=KILL:when={point.ordinal}"]
        return argv + (injection or [])

    def trace_call(self, kind, is_undo, point=None):
        """Return the strace output of one call, and leave the daemon dead if `point` was hit."""
        tool, arguments = self.prepare_call(kind, is_undo)
        argv = [*self.build_strace_command(point), "-p", str(self.pid)]
        with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as strace:
            try:
                self.assertIn("attached", strace.stderr.readline())
                self.assert_call_succeeds(tool, **arguments)
            except ConnectionError:
                strace.wait(30)
            finally:
                strace.terminate()
        return self.trace_file.read_text()

    def assert_undo_restores_tree(self, message):
        """A kill may leave nothing to undo: before a change starts, or after an undo ends."""
        result = self.call_tool("fs_undo", change="last")
        if result.is_error:
            self.assertIn("There is no change", result.text, message)
        self.assertEqual(self.take_snapshot(), self.expected_snapshot, message)
        self.assertEqual(os.listdir(self.data_directory / "pending"), [], message)
        self.assert_call_fails("There is no change", "fs_undo", change="last")

    def list_kill_points(self, kind, is_undo):
        points = parse_kill_points(self.trace_call(kind, is_undo))
        self.assertEqual(self.take_snapshot() == self.expected_snapshot, is_undo)
        self.assert_undo_restores_tree("without a kill")
        return points

    def assert_each_kill_is_recoverable(self, list_points, run_until_killed):
        """`run_until_killed(point)` returns a trace, which must end at `point`.

        A cache that expires adds reads, which shifts the ordinals of `openat`. So after a miss,
        the points are listed again.
        """
        points = list_points()
        point_count = len(points)
        self.assertGreaterEqual(point_count, MIN_KILL_POINT_COUNT)
        for index in range(point_count):
            for _ in range(MAX_ATTEMPT_COUNT):
                trace = run_until_killed(points[index])
                self.start_daemon()
                self.assert_undo_restores_tree(f"after this trace:\n{trace[-2000:]}")
                reached_points = parse_kill_points(trace)[index:]
                if len(reached_points) == 1 and is_killed(reached_points[0], trace):
                    break
                points = list_points()
            else:
                self.fail(f"SIGKILL never came at {points[index].line}:\n{trace}")
        print(f"{self.id()}: {point_count} kill points", file=sys.stderr)

    def assert_kills_are_recoverable(self, kind, is_undo):
        self.assert_each_kill_is_recoverable(
            lambda: self.list_kill_points(kind, is_undo),
            lambda point: self.trace_call(kind, is_undo, point),
        )


class ChangeKillTest(KillPointTestCase):
    """Has one test for each of CHANGES."""


class UndoKillTest(KillPointTestCase):
    """Has one test for each of CHANGES."""


def build_test(kind, is_undo):
    return lambda self: self.assert_kills_are_recoverable(kind, is_undo)


for change_kind in CHANGES:
    setattr(ChangeKillTest, f"test_{change_kind}", build_test(change_kind, is_undo=False))
    setattr(UndoKillTest, f"test_{change_kind}", build_test(change_kind, is_undo=True))


class RecoveryKillTest(KillPointTestCase):
    """The first kill precedes the call's last rename in a root, which leaves most to roll back."""

    def assert_second_kills_are_recoverable(self, kind, is_undo):
        *_, first_point = (
            point
            for point in self.list_kill_points(kind, is_undo)
            if point.syscall.startswith("rename") and str(self.data_directory) not in point.line
        )

        def trace_recovery(point):
            """Without a daemon, `undo` runs the recovery before it lists the changes."""
            self.assertIn("killed by SIGKILL", self.trace_call(kind, is_undo, first_point))
            argv = [*self.build_strace_command(point), *self.command, "undo"]
            subprocess.run(argv, env=self.env, capture_output=True, timeout=100)
            return self.trace_file.read_text()

        def list_recovery_points():
            points = parse_kill_points(trace_recovery(None))
            self.assertIn("rename", [point.syscall[:6] for point in points])
            self.start_daemon()
            self.assert_undo_restores_tree("without a second kill")
            return points

        self.assert_each_kill_is_recoverable(list_recovery_points, trace_recovery)

    def test_case_rename(self):
        self.assert_second_kills_are_recoverable("case_rename", is_undo=False)

    def test_cross_device_overwrite_undo(self):
        self.assert_second_kills_are_recoverable("cross_device_overwrite", is_undo=True)
