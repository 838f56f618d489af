"""Fixtures for tests with the official SDK clients and servers."""

import contextlib
import unittest

from harness import (
    DRIVERS_DIRECTORY,
    NODE,
    SDK1_PYTHON,
    SDK2_PYTHON,
    STATELESS_VERSION,
    Gateway,
    SdkClient,
    find_free_port,
    run_server,
)

PYTHON_DRIVER = DRIVERS_DIRECTORY / "python_client.py"
NODE_DRIVER = DRIVERS_DIRECTORY / "node_client.mjs"
CLIENT_COMMANDS = {
    "python 2 stateless": [SDK2_PYTHON, PYTHON_DRIVER, "stateless"],
    "python 2 session": [SDK2_PYTHON, PYTHON_DRIVER, "session"],
    "python 1 session": [SDK1_PYTHON, PYTHON_DRIVER, "session"],
    "node 2 stateless": [NODE, NODE_DRIVER, "2", "stateless"],
    "node 2 session": [NODE, NODE_DRIVER, "2", "session"],
    "node 1 session": [NODE, NODE_DRIVER, "1", "session"],
}


@contextlib.contextmanager
def run_fixture_server(*flags):
    """Yield the port of drivers/fixture_server.py."""
    port = find_free_port()
    with run_server([SDK2_PYTHON, DRIVERS_DIRECTORY / "fixture_server.py", port, *flags], port):
        yield port


class SdkClientTestCase(unittest.TestCase):
    def setUp(self):
        self.gateway = self.enterContext(Gateway("shell"))

    @contextlib.contextmanager
    def connect_client(self, name, *flags, stdio=False):
        """Yield the client CLIENT_COMMANDS[name] in a subtest, and assert that it exits with 0."""
        entry = self.gateway.get_server_entry(stdio)
        with self.subTest(name), SdkClient(CLIENT_COMMANDS[name], entry, *flags) as client:
            self.assertEqual(client.protocol_version == STATELESS_VERSION, "stateless" in name)
            yield client
            client.stdin.close()
            self.assertEqual(client.wait(), 0)
