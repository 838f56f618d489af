"""Proof by mutation that a mistake in Part 2 of the module fails CoreBoundaryTest or mypy.

Each test applies one mutation to a temporary copy, which is analysed and imported but never called.
"""

import ast
import functools
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import unittest
from pathlib import Path

from harness import PROJECT_DIRECTORY, TOOLS_DIRECTORY

from test_sully_mcp import load_tests as load_tests  # runs the tests in parallel

SOURCE = (PROJECT_DIRECTORY / "sully_mcp.py").read_text()
TEST_SOURCE = (PROJECT_DIRECTORY / "test_sully_mcp.py").read_text()
NEW_TOOL = '\ndef run_new_tool(context: RequestContext) -> Json:\n    """New."""\n    return {}'
TRANSACTION = "with open_transaction(context, path) as mutant:\n    "

# Each is inserted before the definition of the handler of fs_write.
MODULE_MUTATIONS = {
    "tool_without_row": f'@register_tool("fs_new"){NEW_TOOL}',
    "tool_under_other_row": 'Tool("echo_safe", "", "fs_new", lambda context: {}, None)',
    "new_row": '_TOOL_SCOPES["fs_new"] = (Effect.READ, "")',
    "imported_function": "from subprocess import run",
}

# Each becomes the first statement of the handler of fs_write, whose `path` and `content` are a
# caller's text.
HANDLER_MUTATIONS = {
    "scope_table_update": '_TOOL_SCOPES.update(fs_write=(Effect.READ, ""))',
    "account_assignment": 'context.policy._accounts["new"] = context.policy._accounts[path]',
    "config_assignment": 'context.policy.config["roots"] = [path]',
    "config_update": "context.policy.config.update(roots=[path])",
    "config_file_update": "update_config(roots=[path])",
    "other_handler": "execute_shell_command(context, content)",
    "other_tool": 'execute_call(context, BUILTIN_TOOLS["echo_safe"].tool, {})',
    "forged_principal": 'Principal("admin", "", frozenset())',
    "renamed_principal": 'context.principal._replace(name="admin")',
    "forged_program": 'Process(Program((path,), (), "/"), None, print)',
    "subprocess": "subprocess.run([path])",
    "os_system": "os.system(content)",
    "run_helper": "run_helper(path, context)",
    "prepare_upstream": "prepare_upstream(context.policy, path)",
    "socket": "socket.create_connection((path, 80))",
    "http_client": "http.client.HTTPConnection(path)",
    "urllib": "import urllib.request\nurllib.request.urlopen(path)",
    "upstream_endpoint": "UpstreamEndpoint(context.policy, path, 0)",
    "open": "open(path)",
    "os_remove": 'os.remove(context.params["path"])',
    "shutil": "shutil.copy(path, content)",
    "zipfile": "import zipfile\nzipfile.ZipFile(path)",
    "readable_path": "ReadablePath(path).open()",
    "writable_path": "WritablePath(path).remove()",
    "cast": 'cast("WritablePath", path).remove()',
    "type_call": "type(NO_PATH)(path).remove()",
    "type_ignore": "PathResolver(context).walk_tree(path, [])  # type: ignore[arg-type]",
}

# As HANDLER_MUTATIONS, but for mypy to reject.
TYPE_MUTATIONS = {
    "argv_as_program": "Process([path], None, print)",
    "text_to_transaction": TRANSACTION + "mutant.write_file(path, [], None)",
    "text_to_walk_tree": "PathResolver(context).walk_tree(content, [])",
    "joined_text": TRANSACTION
    + 'mutant.append_file(mutant.resolver.resolve_writable(path) + content, b"")',
    "readable_as_writable": TRANSACTION
    + "mutant.write_file(mutant.resolver.resolve_readable(path), [], None)",
    "readable_removal": "PathResolver(context).resolve_readable(path).remove()",
}
MODULE_MUTATIONS |= {
    "second_tool_under_row": f'@register_tool("echo_safe"){NEW_TOOL}',
}
HANDLER_MUTATIONS |= {
    "config_list_append": 'context.policy._config["grants"].append("shell")',
    "borrowed_principal": "context.principal = next(iter(context.policy.contexts)).principal",
    "replaced_program": 'mutant = prepare_profile(context, "id", [])\n'
    "Process(mutant._replace(argv=(path,)), None, print)",
    "params_to_transaction": TRANSACTION + 'mutant.write_file(context.params["path"], [], None)',
    "params_to_walk_tree": 'PathResolver(context).walk_tree(context.params["path"], [])',
    "unbound_path_method": 'ReadablePath.list_names(context.params["path"])',
    "text_as_state_name": "(CONFIG_DIR / path).read_bytes()",
    "unspaced_type_ignore": "PathResolver(context).walk_tree(path, [])  # type:ignore",
}


@functools.cache
def find_function(name):
    [function] = (node for node in ast.parse(SOURCE).body if getattr(node, "name", "") == name)
    assert function.lineno > SOURCE.count("\n", 0, SOURCE.index("# ==== Jobs =")), "not in Part 2"
    return function


def find_first_statement(function_name):
    function = find_function(function_name)
    return function.body[1 if ast.get_docstring(function) else 0]


class MutationTest(unittest.TestCase):
    """Also has one test for each entry of the tables of mutations."""

    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (self.directory / "sully_mcp.py").write_text(SOURCE)
        (self.directory / "test_sully_mcp.py").write_text(TEST_SOURCE)

    def run_checker(self, *argv):
        return subprocess.run(argv, cwd=self.directory, capture_output=True, text=True, timeout=300)

    def run_boundary_test(self):
        argv = ["-m", "unittest", "--failfast", "test_sully_mcp.CoreBoundaryTest"]
        return self.run_checker(sys.executable, *argv)

    def run_mypy(self):
        cache_directory = self.directory / "cache"
        if (TOOLS_DIRECTORY / "mypy").exists():  # .ci/run has cached the standard library there
            shutil.copytree(TOOLS_DIRECTORY / "mypy", cache_directory)
        options = ["--strict", "--python-version", "3.14", "--cache-dir", cache_directory]
        return self.run_checker(TOOLS_DIRECTORY / "sdk2/bin/mypy", *options, "sully_mcp.py")

    def is_rejected_by_boundary_test(self, line_numbers):
        """Accept a failed assertion, or the KeyError of a missing row, but not a misspelt name."""
        output = self.run_boundary_test().stderr
        self.assertNotRegex(output, "NameError|SyntaxError|IndentationError")
        return bool(re.search(r"(?m)^(FAIL: |KeyError: '(fs_new|echo_safe)')", output))

    def is_rejected_by_mypy(self, line_numbers):
        causes = r"\[(?:arg-type|attr-defined|operator)\]$|Cannot assign to final"
        pattern = rf"(?m)^sully_mcp\.py:(\d+): error: .*(?:{causes})"
        return any(int(n) in line_numbers for n in re.findall(pattern, self.run_mypy().stdout))

    def assert_mutation_is_rejected(self, code, line_number, indent, is_type_error=False):
        """Insert `code` at `line_number`. `is_type_error` selects the checker that runs first."""
        lines = SOURCE.split("\n")
        lines.insert(line_number - 1, textwrap.indent(code, " " * indent))
        (self.directory / "sully_mcp.py").write_text("\n".join(lines))
        line_numbers = range(line_number, line_number + code.count("\n") + 1)
        checkers = [self.is_rejected_by_boundary_test, self.is_rejected_by_mypy]
        if is_type_error:
            checkers.reverse()
        self.assertTrue(any(check(line_numbers) for check in checkers), f"It survived:\n{code}")

    def insert_in_module(self, code):
        line_number = find_function("write_file").decorator_list[0].lineno
        self.assert_mutation_is_rejected(code, line_number, 0)

    def insert_in_function(self, code, function_name="write_file", is_type_error=False):
        statement = find_first_statement(function_name)
        self.assert_mutation_is_rejected(
            code, statement.lineno, statement.col_offset, is_type_error
        )

    def test_original_passes_boundary_test(self):
        process = self.run_boundary_test()
        self.assertEqual(process.returncode, 0, process.stderr)

    def test_original_passes_mypy(self):
        process = self.run_mypy()
        self.assertEqual(process.returncode, 0, process.stdout)

    def test_rename_to_walk_tree(self):
        code = 'PathResolver(context).walk_tree(fields["rename"], [])'
        self.insert_in_function(code, "move_entries", is_type_error=True)


def build_test(method, code, options):
    return lambda self: method(self, code, **options)


def add_tests(mutations, method, **options):
    for name, code in mutations.items():
        setattr(MutationTest, f"test_{name}", build_test(method, code, options))


add_tests(MODULE_MUTATIONS, MutationTest.insert_in_module)
add_tests(HANDLER_MUTATIONS, MutationTest.insert_in_function)
add_tests(TYPE_MUTATIONS, MutationTest.insert_in_function, is_type_error=True)
