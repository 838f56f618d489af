"""The `syscalls` part. Android's shared storage is FUSE, where each system call is slow."""

import os
import re
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness import Gateway
from samples import write_file

ENTRY_COUNT = 100
STORAGE_SYMLINKS = ("dcim", "downloads", "movies", "music", "pictures")  # and `shared`
# A real path, a path through a symlink, or a symlink in a call that follows it.
STORAGE_PATTERN = r'/emulated\b|/home/storage/\w+/|^(?!readlink).*/home/storage/\w+"(?!.*NOFOLLOW)'


def count_storage_syscalls(gateway, client, tool, /, **arguments):
    """Return the calls that name shared storage by path or descriptor, by system call."""
    with tempfile.TemporaryDirectory() as directory:
        # -y prints the path of each descriptor. -s0 omits data, such as the paths in a journal.
        argv = ["strace", "-ff", "-y", "-s0", "-o", f"{directory}/thread", "-p", str(gateway.pid)]
        with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as strace:
            try:
                message = strace.stderr.readline()
                assert "attached" in message, message
                client.call_tool(tool, **arguments)
                time.sleep(0.2)  # includes any work after the response
            finally:
                strace.terminate()
                strace.communicate()
        lines = "".join(map(Path.read_text, Path(directory).iterdir())).splitlines()
    assert lines, "strace recorded nothing"
    return Counter(line.partition("(")[0] for line in lines if re.search(STORAGE_PATTERN, line))


def count_bulk_syscalls(gateway, client, tool, entry_count):
    """Copy or move `entry_count` files, or delete as many empty directories, by pattern."""
    directory = gateway.home / f"storage/downloads/{tool}-{entry_count}"
    source, target = directory / "source", directory / "target"
    for index in range(entry_count):
        if tool == "fs_delete":
            (source / str(index)).mkdir(parents=True)
        else:
            write_file(source / f"{index}.txt", b"x" * 1000)
    arguments = {"source": str(source), "destination": str(target)}
    if tool == "fs_delete":
        arguments = {"path": str(source)}
    counts = count_storage_syscalls(gateway, client, tool, pattern="*", **arguments)
    assert len(list(source.glob("*"))) == (entry_count if tool == "fs_copy" else 0)
    assert len(list(target.glob("*"))) == (0 if tool == "fs_delete" else entry_count)
    assert counts.total() >= entry_count, f"STORAGE_PATTERN misses calls: {counts}"
    return counts


def print_counts(title, counts, divisor=1):
    details = ", ".join(f"{name} {count / divisor:g}" for name, count in counts.most_common())
    print(f"{title}: {counts.total() / divisor:g} ({details})")


def benchmark_syscalls():
    """System calls on shared storage. A count per entry is the slope from 100 to 200 entries."""
    with Gateway("storage", installed=True) as gateway:
        storage = gateway.temp_directory / "emulated/0"
        (gateway.home / "storage").mkdir()
        (gateway.home / "storage/shared").symlink_to(storage)
        for name in STORAGE_SYMLINKS:
            (storage / name).mkdir(parents=True)
            (gateway.home / "storage" / name).symlink_to(storage / name)
        client = gateway.connect_http()

        titles = {"fs_move": "Move", "fs_copy": "Copy", "fs_delete": "Delete an empty directory"}
        for tool, title in titles.items():
            count_bulk_syscalls(gateway, client, tool, 1)  # creates the trash, and fills caches
            baseline = count_bulk_syscalls(gateway, client, tool, ENTRY_COUNT)
            counts = count_bulk_syscalls(gateway, client, tool, 2 * ENTRY_COUNT)
            print_counts(f"{title}, per entry", counts - baseline, ENTRY_COUNT)
            print(f"    and {2 * baseline.total() - counts.total()} per tool call")

        for title in ("Create", "Overwrite", "Overwrite with expired path rules"):
            if "expired" in title:
                os.utime(gateway.home)
            arguments = {"path": "note.txt", "content": title, "mode": "overwrite"}
            counts = count_storage_syscalls(gateway, client, "fs_write", **arguments)
            assert (gateway.root / "note.txt").read_text() == title
            print_counts(f"{title}, in ~/sully", counts)
