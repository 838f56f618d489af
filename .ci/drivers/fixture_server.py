"""An upstream on the official Python SDK, with the features that the conformance suite tests.

fixture_server.py PORT [session]. With `session` it rejects 2026-07-28, like an older server.
"""

import sys

import uvicorn
from fixture import changes, completion, prompts, resources, tools
from mcp.server.lowlevel import NotificationOptions, Server
from starlette.responses import Response

STATELESS_HEADER = (b"mcp-protocol-version", b"2026-07-28")


class FixtureServer(Server):
    def create_initialization_options(self):
        """Declare listChanged in sessions too, which is not the SDK's default."""
        options = NotificationOptions(tools_changed=True, prompts_changed=True)
        return super().create_initialization_options(options)


def reject_stateless_requests(app):
    async def filter_request(scope, receive, send):
        if STATELESS_HEADER in scope.get("headers", ()):
            await Response(status_code=400)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return filter_request


def main():
    server = FixtureServer(
        "fixture",
        version="1",
        on_list_tools=tools.list_tools,
        on_call_tool=tools.call_tool,
        on_list_prompts=prompts.list_prompts,
        on_get_prompt=prompts.get_prompt,
        on_list_resources=resources.list_resources,
        on_list_resource_templates=resources.list_templates,
        on_read_resource=resources.read_resource,
        on_completion=completion.complete_argument,
        on_subscriptions_listen=changes.listen_handler,
    )
    app = server.streamable_http_app()
    if sys.argv[2:] == ["session"]:
        app = reject_stateless_requests(app)

    # The gateway keeps a notification stream open, so a graceful shutdown would never finish.
    port = int(sys.argv[1])
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="critical", timeout_graceful_shutdown=0)


if __name__ == "__main__":
    main()
