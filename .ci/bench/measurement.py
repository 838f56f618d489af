"""Sampling, reporting and process statistics. A sampler returns one sample: {metric: value}."""

import re
import subprocess
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

GATEWAY = "sully"


def measure_medians(samplers, round_count):
    """Run the samplers round-robin after one warm-up round. Return medians by metric and name."""
    samples = defaultdict(lambda: defaultdict(list))
    for _ in range(1 + round_count):
        for name, sampler in samplers.items():
            for metric, value in sampler().items():
                samples[metric][name].append(value)
    return {
        metric: {name: median(values[1:]) for name, values in values_by_name.items()}
        for metric, values_by_name in samples.items()
    }


def print_comparison(title, medians, peers=()):
    """Print each metric, and GATEWAY's ratio to the best of `peers`. Above 1x, GATEWAY wins."""
    for metric, values in medians.items():
        cells = [f"{name} {value:,.{2 if value < 10 else 0}f}" for name, value in values.items()]
        if peers:
            exponent = 1 if metric.endswith("/s") else -1
            ratio, peer = min(((values[GATEWAY] / values[key]) ** exponent, key) for key in peers)
            cells.append(f"{ratio:.2f}x against {peer}")
        print(f"{title}, {metric}: {'; '.join(cells)}")


def time_call(client, tool, expected_text, /, **arguments):
    """Sample the latency of a tool call, whose result must contain `expected_text`."""
    text = client.call_tool(tool, **arguments).text
    assert expected_text in text, f"{tool}: {expected_text!r} not in {text[:300]!r}"
    return {"ms": client.elapsed_seconds * 1000}


def time_program(*argv, env=None):
    """Sample the run time of a program, which must exit with 0."""
    start_time = time.perf_counter()
    subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=True, env=env)
    return {"ms": (time.perf_counter() - start_time) * 1000}


def get_cpu_seconds(pid):
    clock_id = (~pid << 3) | 2  # the encoding of clock_getcpuclockid(3)
    return time.clock_gettime(clock_id)


def get_memory_mib(pid, field="VmRSS"):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024
