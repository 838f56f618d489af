"""The `wide` and `bulk` parts: the latency of each feature through each interface, at two sizes.

A row title states the usual size. Each scale has its own input directory.
"""

import json
import os
import time
from datetime import datetime
from functools import partial
from random import Random

import samples
from chores import read_tree
from harness import Gateway, ToolResult
from measurement import get_memory_mib, measure_medians, print_comparison
from office import DOCUMENT_WRITERS
from servers import UPSTREAM_ENTRIES

SCALES = (1, 10)
# tool: (arguments, stub output, expected text)
TERMUX_CASES = {
    "termux_battery_status": ({}, {"percentage": 76}, "76"),
    "termux_toast": ({"text": "a"}, None, "requested"),
    "termux_sms_list": ({}, [{"number": "5550100", "body": "See you"}], "See you"),
}


class CaseRunner:
    """Runs cases through `client`, or the command line if it is None, and records ms by row."""

    def __init__(self, gateway, client, scale):
        self.gateway = gateway
        self.client = client
        self.scale = scale
        self.directory = gateway.root / f"x{scale}"
        self.latencies = {}

    def run_cases(self, *cases):
        self.latencies = {}
        for case in cases:
            case(self)
        return self.latencies

    def record_latency(self, row, seconds, expected_text, text):
        assert expected_text in text, f"{row}: {expected_text[:100]!r} not in {text[:500]!r}"
        self.latencies[row] = seconds * 1000

    def time_cli(self, row, expected_text, *args, stdin=""):
        start_time = time.perf_counter()
        text = self.gateway.run_cli(*args, stdin=stdin).stdout
        self.record_latency(row, time.perf_counter() - start_time, expected_text, text)
        return text

    def time_tool(self, row, expected_text, tool, /, **arguments):
        """Return the result's metadata. Paths are relative to `directory`."""
        for key in arguments.keys() & {"path", "source", "destination"}:
            arguments[key] = str(self.directory / arguments[key])
        if self.client is None:
            text = self.time_cli(row, expected_text, "call", tool, "-", stdin=json.dumps(arguments))
            return ToolResult({"content": [{"type": "text", "text": text}]}).metadata
        result = self.client.call_tool(tool, **arguments)
        self.record_latency(row, self.client.elapsed_seconds, expected_text, result.text)
        return result.metadata

    def time_change(self, row, updates, tool, /, **arguments):
        """Time a change and its undo. `updates` maps paths in `work` to new contents, or None."""
        before = read_tree(self.directory / "work")
        expected = {path: data for path, data in (before | updates).items() if data is not None}
        os.sync()  # otherwise a call waits for earlier writes
        change = self.time_tool(row, '"change":', tool, **arguments)["change"]
        assert read_tree(self.directory / "work") == expected, row
        os.sync()
        self.time_tool(f"undo {row}", '"change":', "fs_undo", change=change)
        assert read_tree(self.directory / "work") == before, row


def write_work_files(directory, file_count, rng):
    for index in range(file_count):
        samples.write_file(
            directory / f"work/files/{index}.txt", rng.randbytes(rng.randint(9, 2000))
        )


def write_inputs(directory, scale, rng):
    write_work_files(directory, 100 * scale, rng)
    samples.write_file(directory / "work/text.txt", b"a line of text\n" * 110_000 * scale + b"end")
    with open(directory / "log.txt", "w") as log:
        log.writelines(f"{index:09} {'x' * 89}\n" for index in range(1, 100_000 * scale + 1))
        log.write("A Needle\n")

    # 7.txt is the newest file, the largest, and the only match of a search.
    for index, mtime in enumerate(samples.generate_datetimes(1000 * scale, rng)):
        samples.write_file(directory / f"list/{index}.txt", b"x" * (index % 50), mtime)
    samples.write_file(directory / "list/7.txt", b"A Needle\n" * 9, datetime(2027, 1, 1, 12))
    for index in range(20 * scale):  # of one size, so that only the content distinguishes them
        samples.write_file(directory / f"photos/{index}.jpg", Random(index // 2).randbytes(500_000))

    (directory / "documents").mkdir()
    for extension, write_document in DOCUMENT_WRITERS.items():
        lines = samples.generate_sentences(1000 * scale, rng)
        write_document(directory / f"documents/a.{extension}", [*lines, f"A Needle in {extension}"])
    samples.write_zip(directory / "a.zip", {f"member{index}": "x" for index in range(1000 * scale)})
    image = samples.build_image("png", 1080, 1200 * scale, noise_rows=230 * scale)
    samples.write_file(directory / "screen.png", image)


def time_reads(runner):
    time_tool = runner.time_tool
    text = "a" * 90_000 * runner.scale
    time_tool("echo 90 KB", text, "echo_safe", text=text)
    time_tool("echo 90 KB, upstream", text, "up7__echo_safe", text=text)
    line = 50_000 * runner.scale
    time_tool("read 10 MB, end", "A Needle", "fs_read", path="log.txt", offset=-1000)
    time_tool("read 10 MB, by line", f"{line:09}", "fs_read", path="log.txt", line=line, lines=30)
    time_tool("hash 10 MB", '"sha256":', "fs_metadata", path="log.txt", sha256=True)
    for query in ("A Needle", "a needle"):
        time_tool(
            f"search 10 MB for {query!r}", "1:A Needle", "fs_find", path="log.txt", text=query
        )
    for extension in DOCUMENT_WRITERS:  # each evicts the previous one from the gateway's cache
        path = f"documents/a.{extension}"
        time_tool(f"read {extension}, 1,000 lines", "Clause 19:", "fs_read", path=path)
    time_tool("read zip, 1,000 members", "member0", "fs_read", path="a.zip")
    time_tool("search those 4 documents", "in xlsx", "fs_find", path="documents", text="a needle")
    time_tool("read image, 1.3 megapixels", '"picture":', "fs_read", path="screen.png")
    time_tool("duplicates, 20 x 500 KB", "duplicate of", "fs_find", path="photos", duplicates=True)


def time_listings(runner):
    cases = [
        ("list", " 0.txt", "fs_list", {}),
        ("total size", f":{1000 * runner.scale}", "fs_metadata", {}),
        ("find by name", "/17.txt", "fs_find", {"name": "17.{txt,md}"}),
        ("find largest", "/7.txt", "fs_find", {"sort": "largest", "limit": 1}),
        ("find by date", "/7.txt", "fs_find", {"after": "2027-01-01", "limit": 1}),
        ("search", "/7.txt:1:", "fs_find", {"text": "a needle"}),
        ("duplicates", "duplicate of", "fs_find", {"duplicates": True}),
    ]
    for row, expected_text, tool, arguments in cases:
        runner.time_tool(f"{row}, 1,000 files", expected_text, tool, path="list", **arguments)


def time_writes(runner):
    content = b"a" * 90_000 * runner.scale
    old = (runner.directory / "work/text.txt").read_bytes()
    cases = [("create", "new", b""), ("append", "text", old), ("overwrite", "text", b"")]
    for mode, stem, prefix in cases:
        updates = {f"{stem}.txt": prefix + content}
        arguments = {"path": f"work/{stem}.txt", "content": content.decode(), "mode": mode}
        runner.time_change(f"{mode} 90 KB", updates, "fs_write", **arguments)
    arguments = {"path": "work/text.txt", "old": "end", "new": "ending"}
    runner.time_change("edit 1.6 MB", {"text.txt": old + b"ing"}, "fs_edit", **arguments)
    arguments = {"source": "work/text.txt", "destination": "work/new.txt"}
    runner.time_change("copy 1.6 MB", {"new.txt": old}, "fs_copy", **arguments)


def time_bulk_changes(runner, size="100 files"):
    files = read_tree(runner.directory / "work/files")
    created = {f"new/{name}": content for name, content in files.items()}
    removed = {f"files/{name}": None for name in files}
    transfer = {"source": "work/files", "destination": "work/new"}
    time_change = runner.time_change
    time_change(f"copy directory, {size}", created, "fs_copy", **transfer)
    time_change(f"copy by pattern, {size}", created, "fs_copy", pattern="*", **transfer)
    time_change(f"move by pattern, {size}", created | removed, "fs_move", pattern="*", **transfer)
    time_change(f"delete by pattern, {size}", removed, "fs_delete", path="work/files", pattern="*")


def time_selections(runner):
    time_tool = runner.time_tool
    count = 100 * runner.scale
    transfer = {"source": "work/files", "destination": "backup", "pattern": "**/*"}
    renaming = transfer | {"rename": "{year}-{month}/{n}.{ext}", "dry_run": True}
    time_tool("dry_run of a rename, 100 files", f'"count":{count},', "fs_move", **renaming)
    time_tool("copy by **/*, 100 files", f'"count":{count},', "fs_copy", **transfer)
    time_tool("repeated copy, 100 files", f'"unchanged":{count},', "fs_copy", **transfer)
    deletion = time_tool("trash directory, 100 files", ".trash/", "fs_delete", path="backup")
    time_tool("list changes", deletion["change"], "fs_undo")
    trashed = runner.gateway.root / deletion["path"]
    assert len(list(trashed.iterdir())) == count
    time_tool("purge from trash, 100 files", '"final":true', "fs_delete", path=trashed)
    assert not trashed.exists()


def time_programs(runner):
    time_tool = runner.time_tool
    time_tool("profile", "hello", "profile_hello")
    count = 200_000 * runner.scale
    job = time_tool("shell_exec, 1.3 MB", '"exit_code":0', "shell_exec", command=f"seq {count}")[
        "job"
    ]
    time_tool("job_output, end of 1.3 MB", f"\n{count}\n", "job_output", job=job, offset=-1000)
    time_tool("job_status, all jobs", job, "job_status")
    arguments = {"command": "wc -c", "interactive": True, "wait": 0}
    job = time_tool("shell_exec, interactive", "running", "shell_exec", **arguments)["job"]
    text = "a" * 90_000 * runner.scale
    time_tool("job_input 90 KB", f"{len(text)}\n", "job_input", job=job, text=text, close=True)
    job = time_tool("shell_exec, interactive", "running", "shell_exec", **arguments)["job"]
    time_tool("job_cancel", "cancelled", "job_cancel", job=job)

    for tool, (arguments, _, expected_text) in TERMUX_CASES.items():
        time_tool(tool, expected_text, tool, **arguments)
        assert runner.gateway.pop_stub_calls(tool.replace("_", "-"))
    contacts = samples.generate_contacts(300 * runner.scale, Random())
    runner.gateway.add_stub("termux-contact-list", contacts)
    phone_number = contacts[-1]["number"]
    arguments = {"command": "termux-contact-list", "match": phone_number}
    time_tool("termux_api, match in 300", phone_number, "termux_api", **arguments)


def time_owner_commands(runner):
    gateway = runner.gateway
    source = runner.directory / "work/files"
    gateway.call_tool("fs_delete", path=str(source), pattern="*")
    runner.time_cli("trash, 100 files", ".trash holds", "trash")
    runner.time_cli("doctor", "trash", "doctor")
    runner.time_cli("undo last, 100 files", "100", "undo", "last")
    assert len(list(source.iterdir())) == 100 * runner.scale
    gateway.call_tool("fs_delete", path=str(source), pattern="*")
    runner.time_cli("trash --empty, 100 files", ".trash", "trash", "--empty")
    assert not list(gateway.root.glob(".trash/**/*.txt"))
    write_work_files(runner.directory, 100 * runner.scale, Random())
    port = str(gateway.port)
    expected_texts = {"status": port, "logs": "fs_delete", "pair": gateway.token, "restart": port}
    for command, expected_text in expected_texts.items():
        runner.time_cli(command, expected_text, command)


def print_latency_table(gateway, clients, scales, *cases):
    samplers = {
        f"{name} x{scale}": partial(CaseRunner(gateway, client, scale).run_cases, *cases)
        for scale in scales
        for name, client in clients.items()
    }
    print(f"{'median ms':38}", *(f"{column:>9}" for column in samplers))
    for row, medians in measure_medians(samplers, 3).items():
        print(f"{row:38}", *(f"{value:9.1f}" for value in medians.values()))


def benchmark_bulk_changes():
    """Copy, move and delete of 20,000 files, and the undo of each."""
    with Gateway(installed=True) as gateway:
        write_work_files(gateway.root / "x1", 20_000, Random())
        case = partial(time_bulk_changes, size="20,000 files")
        print_latency_table(gateway, {"http": gateway.connect_http()}, [1], case)


def benchmark_features():
    """Each feature at the size in its title (x1) and at ten times that (x10), and then memory."""
    with Gateway("all", "shell", "purge", installed=True, start=False) as gateway:
        gateway.run_cli("deny", "storage")  # `doctor` fails if it is granted and absent
        for scale in SCALES:
            write_inputs(gateway.root / f"x{scale}", scale, Random())
        for tool, (_, output, _) in TERMUX_CASES.items():
            gateway.add_stub(tool.replace("_", "-"), output)
        gateway.add_stub("termux-contact-list")
        gateway.start_daemon()
        memory = {"initial": get_memory_mib(gateway.pid)}
        gateway.call_admin("upstreams.import", servers=UPSTREAM_ENTRIES)
        gateway.call_admin("profiles.upsert", id="hello", command="echo", args=["hello"])
        for _ in range(200):  # the retention limit of finished jobs
            gateway.call_tool("profile_hello")

        with gateway.connect_stdio() as stdio_client:
            clients = {"http": gateway.connect_http(), "stdio": stdio_client, "cli": None}
            file_cases = [
                time_reads,
                time_listings,
                time_writes,
                time_bulk_changes,
                time_selections,
            ]
            print_latency_table(gateway, clients, SCALES, *file_cases, time_programs)
        memory["peak"] = get_memory_mib(gateway.pid, "VmHWM")
        memory["final"] = get_memory_mib(gateway.pid)
        print_comparison("Gateway", {"RSS MiB": memory})
        print_latency_table(gateway, {"cli": None}, SCALES, time_owner_commands)
