"""Runs inside the sandbox, so that its mounts and processes persist between commands.

Input lines are shell commands as JSON strings. Output lines are [exit_code, stdout, stderr].
"""

import json
import subprocess
import sys

for line in sys.stdin:
    argv = ["sh", "-ec", json.loads(line)]
    completed = subprocess.run(argv, input="", capture_output=True, errors="replace")
    print(json.dumps([completed.returncode, completed.stdout, completed.stderr]), flush=True)
