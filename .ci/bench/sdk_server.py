"""echo_safe on the official Python SDK, over HTTP in both protocol versions.

    sdk_server.py [--low-memory] PORT

This is the SDK's fastest documented form: its low-level server with JSON responses, and without
logging or tracing. `--low-memory` disables uvloop and httptools.
"""

import sys

import uvicorn
from mcp.server.lowlevel import Server
from mcp.types import CallToolResult, TextContent


async def echo_text(_, params):
    return CallToolResult(content=[TextContent(type="text", text=params.arguments["text"])])


server = Server("peer", on_call_tool=echo_text)
server.middleware.clear()  # the OpenTelemetry spans

low_memory = "--low-memory" in sys.argv
uvicorn.run(
    server.streamable_http_app(json_response=True),
    host="127.0.0.1",
    port=int(sys.argv[-1]),
    loop="asyncio" if low_memory else "uvloop",
    http="h11" if low_memory else "httptools",
    log_level="critical",
    access_log=False,
    proxy_headers=False,
    server_header=False,
)
