// Drives an official TypeScript client, with the protocol of python_client.py.
// node_client.mjs 1|2 session|stateless SERVER_ENTRY [watch]
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

const NOTIFICATION_TIMEOUT_MS = 10_000;
const MODULES = {
  1: ["sdk/client/index.js", "sdk/client/streamableHttp.js", "sdk/client/stdio.js"],
  2: ["client", "client/stdio"],
};

const [sdkVersion, mode, serverEntry, watch] = process.argv.slice(2);
const library = {};
for (const name of MODULES[sdkVersion]) {
  Object.assign(library, await import(`@modelcontextprotocol/${name}`));
}

// The SDK refreshes a list after a list_changed notification. This has the unread results, by kind.
const refreshedLists = new Map();

function createListener(kind) {
  function onChanged(error, items) {
    if (error) throw error;
    refreshedLists.set(kind, items);
  }
  return { debounceMs: 0, onChanged };
}

async function connectClient(entry) {
  const options = {};
  if (mode === "stateless") {
    options.versionNegotiation = { mode: "auto" };
  }
  if (watch) {
    options.listChanged = {
      tools: createListener("tools"),
      prompts: createListener("prompts"),
      resources: createListener("resources"),
    };
  }
  const transport = entry.command
    ? new library.StdioClientTransport(entry)
    : new library.StreamableHTTPClientTransport(new URL(entry.url), { requestInit: entry });
  const client = new library.Client({ name: "check", version: "1" }, options);
  await client.connect(transport);
  return client;
}

async function waitForChange(kind) {
  const deadline = Date.now() + NOTIFICATION_TIMEOUT_MS;
  while (!refreshedLists.has(kind)) {
    if (Date.now() > deadline) throw new Error(`Timed out waiting for ${kind}/list_changed`);
    await sleep(10);
  }
  const names = refreshedLists.get(kind).map((item) => item.name);
  refreshedLists.delete(kind);
  return { names };
}

async function callTool(client, params) {
  const progress = [];
  const options = { onprogress: (update) => progress.push(update.progress) };
  const pending =
    sdkVersion === "1"
      ? client.callTool(params, undefined, options)
      : client.callTool(params, options);
  return { ...(await pending), progress };
}

function handleRequest(client, { method, params }) {
  switch (method) {
    case "resources/read":
      return client.readResource(params);
    case "prompts/get":
      return client.getPrompt(params);
    case "wait_for_change":
      return waitForChange(params.list);
    case "tools/call":
      return callTool(client, params);
    default:
      throw new Error(`Unsupported method ${method}`);
  }
}

const client = await connectClient(JSON.parse(serverEntry));
const version = client.getNegotiatedProtocolVersion?.() ?? client.transport.protocolVersion;
const { tools } = await client.listTools();
console.log(JSON.stringify({ version, tools: tools.map((tool) => tool.name) }));

for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await handleRequest(client, JSON.parse(line))));
}
await client.close();
