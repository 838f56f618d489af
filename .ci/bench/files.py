"""The parts that time file tools and commands against a peer: everyday, files and commands."""

import os
import shutil
import time
from functools import partial
from random import Random

from harness import STDLIB_DIRECTORY, Gateway, StdioClient, build_npm_command
from measurement import (
    GATEWAY,
    get_cpu_seconds,
    measure_medians,
    print_comparison,
    time_call,
    time_program,
)
from samples import write_file

PEER = "server-filesystem"
PEER_TOOLS = {
    "fs_read": "read_text_file",
    "fs_list": "list_directory_with_sizes",
    "fs_write": "write_file",
}
MIB = 2**20
NOTE = "a line of a note\n" * 100
OVERWRITE_ARGUMENTS = {"path": "note-0.txt", "content": NOTE.upper(), "mode": "overwrite"}
# title: (tool, expected text, arguments)
SMALL_CALLS = {
    "Read a note": ("fs_read", NOTE, {"path": "note-7.txt"}),
    "List 20 files": ("fs_list", "note-19.txt", {"path": "."}),
    "Overwrite a note": ("fs_write", "note-0.txt", OVERWRITE_ARGUMENTS),
}


def start_peer(root):
    return StdioClient(build_npm_command("mcp-server-filesystem", root))


def sample_cold_call(call, pids, changed_directory=None):
    """Pause after each call, as an agent does. The CPU time includes work during that pause."""
    if changed_directory:
        os.utime(changed_directory)
    cpu_before = sum(map(get_cpu_seconds, pids))
    sample = call()
    time.sleep(0.05)
    return sample | {"server CPU ms": (sum(map(get_cpu_seconds, pids)) - cpu_before) * 1000}


def benchmark_small_files():
    """Small file calls, each after a pause. Over stdio, the CPU time includes the relay's."""
    with (
        Gateway(installed=True) as gateway,
        Gateway(installed=True) as dotfile_gateway,
        gateway.connect_stdio() as relay,
        start_peer(gateway.root) as peer,
    ):
        for index in range(400):  # about as many as oh-my-zsh has
            write_file(dotfile_gateway.home / f".shell/plugins/{index}/plugin.sh", b"")
        for index in range(20):
            write_file(gateway.root / f"note-{index}.txt", NOTE.encode())
        shutil.copytree(gateway.root, dotfile_gateway.root, dirs_exist_ok=True)
        # name: (client, server pids, home directory)
        servers = {
            GATEWAY: (gateway.connect_http(), [gateway.pid], gateway.home),
            "over stdio": (relay, [gateway.pid, relay.pid], gateway.home),
            "with 400 dotfile directories": (
                dotfile_gateway.connect_http(),
                [dotfile_gateway.pid],
                dotfile_gateway.home,
            ),
            PEER: (peer, [peer.pid], None),
        }

        def compare_calls(title, tool, expected_text, arguments, expire_rules=False):
            samplers = {}
            for name, (client, pids, home) in servers.items():
                tool_name = PEER_TOOLS[tool] if name == PEER else tool
                call = partial(time_call, client, tool_name, expected_text, **arguments)
                for _ in range(300):  # warms up the JIT compiler
                    call()
                samplers[name] = partial(sample_cold_call, call, pids, expire_rules and home)
            print_comparison(title, measure_medians(samplers, 25), [PEER])

        for title, case in SMALL_CALLS.items():
            compare_calls(title, *case)
        assert (dotfile_gateway.root / "note-0.txt").read_text() == NOTE.upper()
        # The gateway caches its path rules for a limited time, or until the home's mtime changes.
        compare_calls(
            "Read with expired path rules", *SMALL_CALLS["Read a note"], expire_rules=True
        )


def write_large_inputs(root):
    rng = Random()
    paths = [path for path in STDLIB_DIRECTORY.rglob("*.py") if "site-packages" not in path.parts]
    sources = [path.read_bytes() for path in paths]
    text = b"".join(filter(bytes.isascii, rng.sample(sources, 300)))
    write_file(root / "large.txt", text[: MIB - 8] + b"THE END\n")

    for index in range(50_000):
        name = f"{rng.randbytes(4).hex()}-{index}.txt"
        write_file(root / f"nested/{index % 40}/{index % 1000}/{name}", b"x" * (index % 100))
        if index < 5000:
            write_file(root / "flat" / name, b"x" * (index % 100))

    total_bytes = 0
    file_count = 0
    while total_bytes < 100_000_000:
        source = rng.choice(sources)
        write_file(root / f"sources/{file_count // 40}/{file_count}.py", source)
        total_bytes += len(source)
        file_count += 1
    write_file(root / f"sources/{file_count // 40}/last.py", b"a Rare Needle\n")
    os.sync()


def benchmark_large_files():
    """Reading, listing and searching at scale."""
    with Gateway(installed=True) as gateway, start_peer(gateway.root) as peer:
        write_large_inputs(gateway.root)
        bind_gateway = partial(partial, time_call, gateway.connect_http())
        bind_peer = partial(partial, time_call, peer)

        def compare_calls(title, round_count, sampler, peer_sampler, peer_name=PEER):
            medians = measure_medians({GATEWAY: sampler, peer_name: peer_sampler}, round_count)
            print_comparison(title, medians, [peer_name])

        sampler = bind_gateway("fs_read", "THE END\n", path="large.txt", limit=MIB)
        peer_sampler = bind_peer("read_text_file", "THE END\n", path="large.txt")
        compare_calls("Read 1 MiB", 25, sampler, peer_sampler)

        sampler = bind_gateway("fs_list", '"next_offset":5000', path="flat", limit=5000)
        peer_sampler = bind_peer("list_directory_with_sizes", "5000 files", path="flat")
        compare_calls("List 5,000 files with sizes", 25, sampler, peer_sampler)

        suffix = "-31337.txt"
        sampler = bind_gateway("fs_find", suffix, path="nested", name=f"*{suffix}")
        peer_sampler = bind_peer("search_files", suffix, path="nested", pattern=f"**/*{suffix}")
        compare_calls("Find a name among 50,000 in 1,000 directories", 3, sampler, peer_sampler)

        sampler = bind_gateway("fs_find", "last.py:1:", path="sources", text="Rare Needle")
        grep_sampler = partial(
            time_program, "grep", "-rnF", "Rare Needle", gateway.root / "sources"
        )
        compare_calls("Search 100 MB of text", 7, sampler, grep_sampler, "grep -rnF")


def print_overhead(title, gateway_sampler, direct_sampler):
    medians = measure_medians({GATEWAY: gateway_sampler, "direct": direct_sampler}, 300)["ms"]
    print_comparison(title, {"ms": medians | {"added": medians[GATEWAY] - medians["direct"]}})


def benchmark_commands():
    """Latency added to a shell command and to a Termux command."""
    with Gateway("shell", installed=True, start=False) as gateway:
        battery_stub = gateway.add_stub("termux-battery-status", {"percentage": 76})
        gateway.start_daemon()
        client = gateway.connect_http()
        print_overhead(
            "shell_exec true",
            partial(time_call, client, "shell_exec", '"exit_code":0', command="true"),
            partial(time_program, shutil.which("bash"), "-lc", "true", env=gateway.env),
        )
        print_overhead(
            "termux_battery_status",
            partial(time_call, client, "termux_battery_status", '"percentage":76'),
            partial(time_program, battery_stub),
        )
