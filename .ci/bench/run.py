"""The benchmark. `run.py [PART...]` runs the named parts, by default all of them.

Every response is verified. An incorrect one aborts the run with exit code 1.
"""

import argparse
import os
import platform
import re
import subprocess
import time
from pathlib import Path

import chores
import files
import servers
import syscalls
import wide
from harness import NODE

PARTS = {
    "calls": servers.benchmark_calls,
    "footprint": servers.benchmark_footprint,
    "upstreams": servers.benchmark_upstreams,
    "everyday": files.benchmark_small_files,
    "files": files.benchmark_large_files,
    "bulk": wide.benchmark_bulk_changes,
    "commands": files.benchmark_commands,
    "syscalls": syscalls.benchmark_syscalls,
    "chores": chores.benchmark_chores,
    "wide": wide.benchmark_features,
}


def describe_machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model[1] if model else platform.machine()
    node_version = subprocess.check_output([NODE, "--version"], text=True).strip()
    return f"{os.cpu_count()} cores, {cpu}; Python {platform.python_version()}; Node {node_version}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS)
    names = parser.parse_args().parts or PARTS
    os.environ.pop("NODE_EXTRA_CA_CERTS", None)  # it increases Node's start-up time and memory
    print(describe_machine())
    for name in names:
        print(f"\n== {name}: {PARTS[name].__doc__}")
        start_time = time.monotonic()
        PARTS[name]()
        print(f"({name} took {time.monotonic() - start_time:.0f} s)")


if __name__ == "__main__":
    main()
