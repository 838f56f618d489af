"""The official conformance suite, with the gateway as a server and as a client of upstreams."""

import json
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

from harness import (
    CI_DIRECTORY,
    DRIVERS_DIRECTORY,
    NODE,
    PYTHON,
    SESSION_VERSION,
    STATELESS_VERSION,
    Gateway,
    HttpClient,
    build_mcp_url,
    build_npm_command,
    find_free_port,
    run_server,
)
from sdk_clients import run_fixture_server

EXPECTED_SCORES = {SESSION_VERSION: "22 of 30", STATELESS_VERSION: "37 of 37"}
REQUIREMENTS = CI_DIRECTORY / "node_modules/@modelcontextprotocol/conformance/requirements"

# Name prefixes of the scenarios for unsupported features. All other required scenarios must pass.
UNSUPPORTED_PREFIXES = (
    # Logging and resource subscriptions.
    "logging-set-level",
    "tools-call-with-logging",
    "resources-subscribe",
    "resources-unsubscribe",
    # Sampling and elicitation in sessions.
    "tools-call-sampling",
    "tools-call-elicitation",
    "elicitation-sep",
    # OAuth.
    "auth/",
)


def list_required_scenarios(version, role):
    text = (REQUIREMENTS / f"{version}.yaml").read_text()
    section = re.search(rf"(?ms)^{role}:\n(.*?)^\w", text)[1]
    return re.findall(r"(?m)^  - (\S+)", section)


def collect_failures(checks):
    """Return failures and warnings by check id. A scenario with no successful check fails."""
    failures = {
        check["id"]: check.get("errorMessage")
        for check in checks
        if check["status"] in ("FAILURE", "WARNING")
    }
    if not any(check["status"] == "SUCCESS" for check in checks):
        failures["no-success"] = "No check passed."
    return failures


def run_suite(*args):
    """Return the failures of each scenario that ran, by scenario name."""
    results = {}
    with tempfile.TemporaryDirectory() as output_directory:
        argv = build_npm_command("conformance", *args, "-o", output_directory)
        subprocess.run(argv, capture_output=True)
        for path in Path(output_directory).rglob("checks.json"):
            scenario = re.sub(r"-\d{4}-\d\d-\d\dT.*", "", path.parent.name)
            results[scenario] = collect_failures(json.loads(path.read_text()))
    return results


def run_client_scenario(version, scenario):
    command = f"{PYTHON} {DRIVERS_DIRECTORY}/conformance_client.py"
    options = ["--command", command, "--scenario", scenario, "--spec-version", version]
    return run_suite("client", *options)[scenario]


class FixtureUpstreamTestCase(unittest.TestCase):
    maxDiff = None

    def setUp(self):
        self.fixture_port = self.enterContext(run_fixture_server())
        self.gateway = self.enterContext(Gateway())
        entry = {"url": build_mcp_url(self.fixture_port), "prefix": "", "resources": True}
        self.gateway.call_admin("upstreams.import", servers={"fixture": entry})


class ServerConformanceTest(FixtureUpstreamTestCase):
    def start_token_relay(self):
        """Return a port that forwards to the gateway and adds the token."""
        port = find_free_port()
        relay = DRIVERS_DIRECTORY / "token_relay.mjs"
        argv = [NODE, relay, port, self.gateway.port, self.gateway.token]
        self.enterContext(run_server(argv, port))
        return port

    def assert_score(self, port, version):
        """Return the results of all scenarios, including optional ones."""
        results = run_suite("server", "--url", build_mcp_url(port), "--requirements", version)
        required = list_required_scenarios(version, "server")
        failed = [name for name in required if results[f"server-{name}"]]
        unexpected = [name for name in failed if not name.startswith(UNSUPPORTED_PREFIXES)]
        self.assertEqual({name: results[f"server-{name}"] for name in unexpected}, {})

        score = f"{len(required) - len(failed)} of {len(required)}"
        self.assertEqual(score, EXPECTED_SCORES[version])
        print(f"\n{version}: {score} required server scenarios pass", end=" ", flush=True)
        return results

    def test_fixture_baseline_score(self):
        for version in EXPECTED_SCORES:
            self.assert_score(self.fixture_port, version)

    def test_session_score(self):
        self.assert_score(self.start_token_relay(), SESSION_VERSION)

    def test_stateless_score(self):
        results = self.assert_score(self.start_token_relay(), STATELESS_VERSION)
        for optional in ("http-header-validation", "http-custom-header-server-validation"):
            self.assertEqual(results[f"server-{optional}"], {})


class ForwardingTest(FixtureUpstreamTestCase):
    def setUp(self):
        super().setUp()
        self.fixture_client = HttpClient(self.fixture_port, "", stateless=True)
        self.gateway_client = self.gateway.connect_http(stateless=True)

    def test_results_are_unchanged(self):
        argument = {"name": "id", "value": "tes"}
        prompt = {"type": "ref/prompt", "name": "test_prompt_with_arguments"}
        template = {"type": "ref/resource", "uri": "test://template/{id}/data"}
        requests = [
            ("tools/call", {"name": "test_every_block"}, "content"),
            ("prompts/list", {}, "prompts"),
            ("prompts/get", {"name": "test_prompt_with_image"}, "messages"),
            ("resources/list", {}, "resources"),
            ("resources/templates/list", {}, "resourceTemplates"),
            ("resources/read", {"uri": "test://static-binary"}, "contents"),
            ("resources/read", {"uri": "test://template/7/data"}, "contents"),
            ("completion/complete", {"ref": prompt, "argument": argument}, "completion"),
            ("completion/complete", {"ref": template, "argument": argument}, "completion"),
        ]
        for method, params, key in requests:
            with self.subTest(method, **params):
                expected = self.fixture_client.send_request(method, params)[key]
                self.assertEqual(self.gateway_client.send_request(method, params)[key], expected)

    def test_tool_definitions_are_unchanged(self):
        expected = self.fixture_client.list_tools()
        del expected["test_root_union"]
        actual = self.gateway_client.list_tools()
        self.assertEqual({name: actual.get(name) for name in expected}, expected)

    def test_root_union_is_flattened(self):
        schema = self.gateway_client.list_tools()["test_root_union"]["inputSchema"]
        self.assertNotIn("oneOf", schema)
        self.assertCountEqual(schema["properties"], ["city", "postcode"])
        self.assertFalse(schema.get("required"))


class ClientConformanceTest(unittest.TestCase):
    maxDiff = None

    def test_required_scenarios_pass(self):
        for version in EXPECTED_SCORES:
            for scenario in list_required_scenarios(version, "client"):
                if not scenario.startswith(UNSUPPORTED_PREFIXES):
                    with self.subTest(f"{version} {scenario}"):
                        self.assertEqual(run_client_scenario(version, scenario), {})

    def test_schema_loses_only_root_union(self):
        # This scenario is optional. The gateway flattens root unions, which model providers reject.
        failures = run_client_scenario(STATELESS_VERSION, "json-schema-2020-12-preservation")
        self.assertEqual(list(failures), ["sep-2106-client-composition-keywords-preserved"])
