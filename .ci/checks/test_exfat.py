"""Shared storage on real exFAT, which ignores case and stores no modes or symlinks."""

import os
import subprocess

import harness  # noqa: F401 (puts the project on sys.path)

from test_sully_mcp import MIB, RandomizedTestCase

MTIME_NS = 1_600_000_000_123_456_789


def run_command(*argv):
    return subprocess.check_output(argv, text=True, stderr=subprocess.PIPE).strip()


class ExfatTestCase(RandomizedTestCase):
    """`shared` is the mount point, and the target of ~/storage/shared."""

    grants = ("storage",)
    autostart = False
    maxDiff = None

    def setUp(self):
        super().setUp()
        self.shared = self.create_shared_storage()
        image = self.temp_directory / "exfat.img"
        image.touch()
        os.truncate(image, 64 * MIB)
        run_command("mkfs.exfat", image)
        device = run_command("losetup", "--find", "--show", image)
        self.addCleanup(run_command, "losetup", "--detach", device)
        run_command("mount.exfat-fuse", device, self.shared)
        self.addCleanup(run_command, "umount", "--lazy", self.shared)
        self.addCleanup(self.terminate_daemon)
        self.start_daemon()

    def read_files(self):
        """Map the stored name of each file at the top of the volume to its text."""
        return {path.name: path.read_text() for path in self.shared.iterdir() if path.is_file()}

    def undo_last_change(self):
        self.assert_call_succeeds("fs_undo", change="last")


class UndoPropertyTest(ExfatTestCase):
    def test_undo_restores_snapshot(self):
        roots = [self.shared / "first", self.shared / "second"]
        for root in roots:
            root.mkdir()
        self.assert_undo_restores_snapshots(roots, has_modes_and_symlinks=False)

    def test_undo_across_file_systems(self):
        self.assert_undo_restores_snapshots([self.root, self.shared], has_modes_and_symlinks=False)


class MixedCaseUndoPropertyTest(ExfatTestCase):
    def take_snapshot(self, *args, **options):
        """The kernel caches each spelling of a name separately for 1 s. A remount drops that."""
        run_command("mount", "--internal-only", "-o", "remount", self.shared)
        return super().take_snapshot(*args, **options)

    def generate_change(self, roots):
        """Spell each name below the mount point in a random case."""
        tool, arguments = super().generate_change(roots)
        if tool == "fs_move" and self.random.random() < 0.3:
            arguments["destination"] = arguments["source"]
        for key in sorted(arguments.keys() & {"path", "source", "destination"}):
            names = arguments[key].removeprefix(str(self.shared)).split("/")
            names = [self.random.choice([name, name.swapcase()]) for name in names]
            arguments[key] = str(self.shared) + "/".join(names)
        return tool, arguments

    def test_undo_restores_snapshot(self):
        self.assert_undo_restores_snapshots([self.shared], has_modes_and_symlinks=False)


class CaseTest(ExfatTestCase):
    def test_colliding_rename_is_rejected(self):
        expected = {f"IMG_{number}.JPG": f"photo {number}" for number in range(4)}
        for name, text in expected.items():
            self.write_file(self.shared / name, text)
        arguments = {"source": str(self.shared), "destination": str(self.shared)}
        arguments |= {"pattern": "*.jpg", "rename": "IMG_{n}.{ext}", "overwrite": True}
        self.assert_call_fails("collide", "fs_move", **arguments)
        self.assertEqual(self.read_files(), expected)

    def test_edit_keeps_stored_name(self):
        self.write_file(self.shared / "Notes.TXT", "old")
        self.assert_call_succeeds("fs_edit", path="~/storage/shared/notes.txt", old="o", new="go")
        self.assertEqual(self.read_files(), {"Notes.TXT": "gold"})

    def test_overwrite_keeps_stored_name(self):
        self.write_file(self.shared / "Notes.TXT", "old")
        path = "~/storage/shared/notes.txt"
        self.assert_call_succeeds("fs_write", path=path, content="new", mode="overwrite")
        self.assertEqual(self.read_files(), {"Notes.TXT": "new"})

    def test_case_rename_is_undoable(self):
        self.write_file(self.shared / "a.jpg", "photo")
        arguments = {"source": f"{self.shared}/a.jpg", "destination": f"{self.shared}/A.JPG"}
        self.assert_call_succeeds("fs_move", **arguments)
        self.assertEqual(self.read_files(), {"A.JPG": "photo"})
        self.undo_last_change()
        self.assertEqual(self.read_files(), {"a.jpg": "photo"})

    def test_git_spellings_are_protected(self):
        self.write_file(self.shared / ".git/config", "old")
        for name in (".GIT", ".g\u200bit"):
            arguments = {"path": f"{self.shared}/{name}/config", "content": "new"}
            self.assert_call_fails("protected", "fs_write", mode="overwrite", **arguments)
        self.assertEqual((self.shared / ".git/config").read_text(), "old")

    def test_trash_spelling_needs_purge(self):
        self.write_file(self.shared / "a.jpg", "photo")
        self.assert_call_succeeds("fs_delete", path=f"{self.shared}/a.jpg")
        self.assert_call_fails("purge", "fs_delete", path=f"{self.shared}/.TRASH")
        self.undo_last_change()
        self.assertEqual(self.read_files(), {"a.jpg": "photo"})


class MetadataTest(ExfatTestCase):
    def setUp(self):
        super().setUp()
        for name, mode in {"tree/script": 0o755, "tree/secret": 0o600}.items():
            self.write_file(name).chmod(mode)
            os.utime(self.root / name, ns=(0, MTIME_NS))
        (self.root / "tree").chmod(0o750)

    def read_metadata(self):
        metadata = {name: (self.root / name).stat() for name in self.list_names()}
        return {
            name: (f"{fields.st_mode:o}", (self.root / name).is_file() and fields.st_mtime_ns)
            for name, fields in metadata.items()
        }

    def move_to_shared_storage(self, source):
        self.assert_call_succeeds("fs_move", source=source, destination="~/storage/shared/moved")

    def assert_undo_restores_metadata(self, source):
        expected = self.read_metadata()
        self.move_to_shared_storage(source)
        self.restart_daemon()
        self.undo_last_change()
        self.assertEqual(self.read_metadata(), expected)

    def test_move_keeps_mtime(self):
        self.move_to_shared_storage("tree/secret")
        mtime_ns = (self.shared / "moved").stat().st_mtime_ns
        self.assertAlmostEqual(mtime_ns, MTIME_NS, delta=10**9)  # exFAT stores no nanoseconds

    def test_undo_restores_file_metadata(self):
        self.assert_undo_restores_metadata("tree/secret")

    def test_undo_restores_tree_metadata(self):
        self.assert_undo_restores_metadata("tree")
