"""Drives the official Python client.

    python_client.py session|stateless SERVER_ENTRY [watch]

SERVER_ENTRY is an `mcpServers` entry in JSON. The first output line is {version, tools}. After it,
each input line is {method, params} and each output line is its result. With `watch`, which requires
SDK 2, the method `wait_for_change` waits for a list_changed notification for the list `params.list`
and returns the refreshed {names}.
"""

import asyncio
import collections
import contextlib
import json
import sys

import mcp
from mcp.client.streamable_http import streamable_http_client

IS_SDK2 = hasattr(mcp, "Client")
NOTIFICATION_TIMEOUT = 10

if IS_SDK2:
    import httpx2 as httpx
else:
    import httpx


def dump_result(result):
    return result.model_dump(mode="json", by_alias=True, exclude_none=True)


class Driver:
    def __init__(self, stack):
        self.enter_context = stack.enter_async_context
        self.client = None
        self.notification_events = collections.defaultdict(asyncio.Event)  # by method

    async def create_transport(self, entry):
        if "command" in entry:
            return mcp.stdio_client(mcp.StdioServerParameters(**entry))
        http = await self.enter_context(httpx.AsyncClient(headers=entry["headers"], timeout=120))
        return streamable_http_client(entry["url"], http_client=http)

    async def connect_client(self, mode, entry):
        """Return the negotiated protocol version."""
        transport = await self.create_transport(entry)
        if IS_SDK2:
            sdk_mode = "auto" if mode == "stateless" else "legacy"
            client = mcp.Client(transport, mode=sdk_mode, message_handler=self.handle_message)
            self.client = await self.enter_context(client)
            return self.client.protocol_version

        read_stream, write_stream, *_ = await self.enter_context(transport)
        self.client = await self.enter_context(mcp.ClientSession(read_stream, write_stream))
        result = await self.client.initialize()
        return result.protocolVersion

    async def subscribe_to_changes(self):
        """In the stateless protocol, notifications require a subscription."""
        subscription = self.client.listen(
            tools_list_changed=True, prompts_list_changed=True, resources_list_changed=True
        )
        await self.enter_context(subscription)

    async def handle_message(self, message):
        if not isinstance(message, Exception):
            self.notification_events[message.method].set()

    async def wait_for_change(self, kind):
        event = self.notification_events[f"notifications/{kind}/list_changed"]
        await asyncio.wait_for(event.wait(), NOTIFICATION_TIMEOUT)
        event.clear()
        listing = await getattr(self.client, f"list_{kind}")()
        return {"names": [item.name for item in getattr(listing, kind)]}

    async def call_tool(self, params):
        progress = []

        async def record_progress(value, total, message):
            progress.append(value)

        result = await self.client.call_tool(**params, progress_callback=record_progress)
        return dump_result(result) | {"progress": progress}

    async def handle_request(self, method, params):
        match method:
            case "resources/read":
                return dump_result(await self.client.read_resource(**params))
            case "prompts/get":
                return dump_result(await self.client.get_prompt(**params))
            case "wait_for_change":
                return await self.wait_for_change(params["list"])
            case "tools/call":
                return await self.call_tool(params)
        raise ValueError(f"unsupported method {method!r}")


async def main(mode, entry, *flags):
    async with contextlib.AsyncExitStack() as stack:
        driver = Driver(stack)
        version = await driver.connect_client(mode, json.loads(entry))
        if "watch" in flags and mode == "stateless":
            await driver.subscribe_to_changes()
        listing = await driver.client.list_tools()
        tools = [tool.name for tool in listing.tools]
        print(json.dumps({"version": version, "tools": tools}), flush=True)

        while line := await asyncio.to_thread(sys.stdin.readline):
            result = await driver.handle_request(**json.loads(line))
            print(json.dumps(result), flush=True)


asyncio.run(main(*sys.argv[1:]))
