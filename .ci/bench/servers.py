"""The parts that compare the gateway with other HTTP servers: calls, footprint and upstreams."""

import json
import os
import re
import socket
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import harness
from harness import NODE, Gateway, HttpClient, build_stdio_entry, find_free_port, run_server
from measurement import (
    GATEWAY,
    get_cpu_seconds,
    get_memory_mib,
    measure_medians,
    print_comparison,
    time_call,
)

BENCH_DIRECTORY = Path(__file__).resolve().parent
UPSTREAM_COMMAND = [NODE, BENCH_DIRECTORY / "upstream.mjs"]
UPSTREAM_ENTRIES = {f"up{index}": build_stdio_entry(UPSTREAM_COMMAND) for index in range(20)}
# Each command takes the port as its last argument.
SDK_COMMANDS = {
    "TypeScript SDK": [NODE, BENCH_DIRECTORY / "sdk_server.mjs"],
    "Python SDK": [harness.SDK2_PYTHON, BENCH_DIRECTORY / "sdk_server.py"],
}
LOW_MEMORY_COMMANDS = SDK_COMMANDS | {"Python SDK": [*SDK_COMMANDS["Python SDK"], "--low-memory"]}
LOAD_SCENARIOS = {
    "Sessions": {},
    "2026-07-28": {"stateless": True},
    "8 connections": {"connections": 8},
    "A new connection per call": {"reconnect": True},
}
PLACEHOLDER = 1000000000  # each request has a unique number of the same length instead
ROUND_COUNT = 5
CALLS_PER_ROUND = 800
JIT_WARMUP_CALLS = 25_000
IDLE_SECONDS = 20


class Endpoint(NamedTuple):
    port: int
    pid: int
    token: str = "unused"
    tool: str = "echo_safe"


def start_server(stack, argv):
    port = find_free_port()
    return Endpoint(port, stack.enter_context(run_server([*argv, port], port)).pid)


def start_gateway(stack, installed=True):
    gateway = stack.enter_context(Gateway(installed=installed))
    return gateway, Endpoint(gateway.port, gateway.pid, gateway.token)


def build_raw_request(endpoint, stateless):
    """Return the bytes of an echo request, in a new session unless `stateless`."""
    client = HttpClient(endpoint.port, endpoint.token, stateless)
    params = {"name": endpoint.tool, "arguments": {"text": str(PLACEHOLDER)}}
    message, headers = client.build_request("tools/call", params, PLACEHOLDER)
    client.connection.close()
    body = json.dumps(message, separators=(",", ":"))
    headers |= {"Host": f"127.0.0.1:{endpoint.port}", "Content-Length": len(body)}
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST /mcp HTTP/1.1\r\n{header_lines}\r\n{body}".encode()


def run_load(endpoint, call_count=CALLS_PER_ROUND, stateless=False, connections=1, reconnect=False):
    """Send one request on each connection, then read each response, and repeat.

    This uses raw sockets, because `http.client` takes more CPU time than the servers do.
    """
    template = build_raw_request(endpoint, stateless)
    sockets = {}
    latencies = []
    cpu_before = get_cpu_seconds(endpoint.pid)
    for first_id in range(PLACEHOLDER, PLACEHOLDER + call_count, connections):
        start_time = time.perf_counter()
        for index in range(connections):
            if index not in sockets:
                sockets[index] = socket.socket()
                sockets[index].connect(("127.0.0.1", endpoint.port))
            sockets[index].sendall(
                template.replace(b"%d" % PLACEHOLDER, b"%d" % (first_id + index))
            )
        for index in range(connections):
            response = b""
            while not response.endswith((b"}", b"\r\n0\r\n\r\n")):  # a plain or a chunked body
                chunk = sockets[index].recv(8192)
                assert chunk, f"the connection closed after {response}"
                response += chunk
            assert b'"text":"%d"' % (first_id + index) in response, response
            if reconnect:
                sockets.pop(index).close()
        latencies.append(time.perf_counter() - start_time)
    cpu_seconds = get_cpu_seconds(endpoint.pid) - cpu_before
    for connection in sockets.values():
        connection.close()
    return {
        "CPU µs/call": cpu_seconds / call_count * 1e6,
        "calls/s": call_count / sum(latencies),
        "latency µs": median(latencies) * 1e6,
    }


def run_with_each_affinity(benchmark):
    """Run on one core, then on all. Waking another core can cost as much as a whole call."""
    all_cores = os.sched_getaffinity(0)
    for title, cores in {"One core": {min(all_cores)}, "All cores": all_cores}.items():
        print(f"-- {title}")
        os.sched_setaffinity(0, cores)
        with ExitStack() as stack:
            benchmark(stack)


def compare_call_costs(stack):
    endpoints = {GATEWAY: start_gateway(stack)[1]}
    endpoints |= {name: start_server(stack, argv) for name, argv in SDK_COMMANDS.items()}
    for stateless in (False, True):
        run_load(endpoints["TypeScript SDK"], JIT_WARMUP_CALLS, stateless)
    for title, options in LOAD_SCENARIOS.items():
        samplers = {name: partial(run_load, endpoints[name], **options) for name in endpoints}
        medians = measure_medians(samplers, ROUND_COUNT)
        del medians["latency µs"]  # redundant with calls/s
        print_comparison(title, medians, SDK_COMMANDS)


def benchmark_calls():
    """CPU time and throughput of echo calls."""
    run_with_each_affinity(compare_call_costs)


def call_echo(port, token):
    deadline = time.monotonic() + 30
    while not harness.is_listening(port):  # wait_until polls too coarsely to time a start
        assert time.monotonic() < deadline, f"port {port} is closed after 30 s"
        time.sleep(0.001)
    client = HttpClient(port, token)
    assert client.call_tool("echo_safe", text="first").text == "first"
    client.connection.close()


def time_startup(argv, port, token="unused", gateway=None):
    start_time = time.perf_counter()
    with subprocess.Popen(argv, env=gateway and gateway.env, stdout=subprocess.DEVNULL) as process:
        try:
            call_echo(port, token)
            return {"ms": (time.perf_counter() - start_time) * 1000}
        finally:
            if gateway:
                process.wait()
                gateway.run_cli("stop")
            process.terminate()


def count_context_switches(pid):
    """Return the count of each thread."""
    return {
        path: sum(map(int, re.findall(r"switches:\s+(\d+)", path.read_text())))
        for path in Path(f"/proc/{pid}/task").glob("*/status")
    }


def compare_idle_costs(endpoints):
    for endpoint in endpoints.values():
        call_echo(endpoint.port, endpoint.token)
    time.sleep(1)
    before = {name: count_context_switches(endpoint.pid) for name, endpoint in endpoints.items()}
    time.sleep(IDLE_SECONDS)
    wakeups = {}
    for name, endpoint in endpoints.items():
        after = count_context_switches(endpoint.pid)
        wakeups[name] = len(before[name].keys() - after.keys())  # threads that exited
        wakeups[name] += sum(count - before[name].get(path, 0) for path, count in after.items())
    memory = {name: get_memory_mib(endpoint.pid) for name, endpoint in endpoints.items()}
    print_comparison("Idle", {"RSS MiB": memory}, SDK_COMMANDS)
    print_comparison("Idle", {f"wake-ups in {IDLE_SECONDS} s": wakeups})


def benchmark_footprint():
    """Start-up time, idle memory and idle wake-ups, of the copied file and the installed one."""
    endpoints = {}
    samplers = {}
    with ExitStack() as stack:
        for name, installed in {GATEWAY: False, f"{GATEWAY} installed": True}.items():
            endpoints[name] = start_gateway(stack, installed)[1]
            gateway = stack.enter_context(Gateway(installed=installed, start=False))
            argv = [*gateway.command, "start"]
            samplers[name] = partial(time_startup, argv, gateway.port, gateway.token, gateway)
        for name, argv in LOW_MEMORY_COMMANDS.items():
            endpoints[name] = start_server(stack, argv)
            port = find_free_port()
            samplers[name] = partial(time_startup, [*argv, str(port)], port)
        compare_idle_costs(endpoints)
        print_comparison("Start to first response", measure_medians(samplers, 7), SDK_COMMANDS)


def sample_direct_latency(client, call_count=CALLS_PER_ROUND):
    texts = map(str, range(call_count))
    latencies = [time_call(client, "echo_safe", text, text=text)["ms"] for text in texts]
    return {"latency µs": median(latencies) * 1000}


def compare_proxy_overhead(stack):
    gateway, endpoint = start_gateway(stack)
    gateway.call_admin("upstreams.import", servers={"up": UPSTREAM_ENTRIES["up0"]})
    port = find_free_port()
    # --no-eventStore is the only option of mcp-proxy that reduces its latency.
    argv = harness.build_npm_command("mcp-proxy", "--host", "127.0.0.1", "--port", port)
    proxy = stack.enter_context(
        run_server([*argv, "--no-eventStore", "--", *UPSTREAM_COMMAND], port)
    )
    direct_client = stack.enter_context(harness.StdioClient(UPSTREAM_COMMAND))
    samplers = {
        GATEWAY: partial(run_load, endpoint._replace(tool="up__echo_safe")),
        "mcp-proxy": partial(run_load, Endpoint(port, proxy.pid)),
        "direct": partial(sample_direct_latency, direct_client),
    }
    for sampler in samplers.values():
        sampler(JIT_WARMUP_CALLS)
    latencies = measure_medians(samplers, ROUND_COUNT)["latency µs"]
    baseline = latencies.pop("direct")
    overheads = {name: latency - baseline for name, latency in latencies.items()}
    print_comparison(
        f"Added to a stdio call of {baseline:.0f} µs", {"µs": overheads}, ["mcp-proxy"]
    )


def time_listing_after_restart(gateway):
    gateway.restart_daemon()
    client = gateway.connect_http()
    assert {f"{name}__echo_safe" for name in UPSTREAM_ENTRIES} <= client.list_tools().keys()
    children = subprocess.run(["pgrep", "-P", str(gateway.pid)], capture_output=True).stdout
    child_count = len(children.split())
    return {"ms": client.elapsed_seconds * 1000, "child processes": child_count}


def benchmark_upstreams():
    """Listing of cached upstreams, and the latency added to an upstream's call."""
    with Gateway(installed=True) as gateway:
        gateway.call_admin("upstreams.import", servers=UPSTREAM_ENTRIES)
        samplers = {GATEWAY: partial(time_listing_after_restart, gateway)}
        print_comparison(
            "List 20 upstreams after a restart", measure_medians(samplers, ROUND_COUNT)
        )
    run_with_each_affinity(compare_proxy_overhead)
