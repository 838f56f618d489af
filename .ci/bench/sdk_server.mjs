// echo_safe on the official TypeScript SDK, over HTTP in both protocol versions.
//
//   sdk_server.mjs PORT
//
// This is the SDK's fastest documented form: its low-level server with JSON responses and a
// pre-parsed body, as behind Express.
import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { NodeStreamableHTTPServerTransport, toNodeHandler } from "@modelcontextprotocol/node";
import { createMcpHandler, Server } from "@modelcontextprotocol/server";

function createMcpServer() {
  const server = new Server({ name: "peer", version: "1" }, { capabilities: { tools: {} } });
  server.setRequestHandler("tools/call", ({ params }) => ({
    content: [{ type: "text", text: params.arguments.text }],
  }));
  return server;
}

// This handler responds with JSON unless a tool sends a notification.
const handleStatelessRequest = toNodeHandler(createMcpHandler(createMcpServer));
const sessions = new Map();

async function createSession() {
  const transport = new NodeStreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    enableJsonResponse: true,
    onsessioninitialized: (id) => sessions.set(id, transport),
  });
  await createMcpServer().connect(transport);
  return transport;
}

async function routeRequest(request, response, body) {
  if (request.headers["mcp-method"]) {
    return handleStatelessRequest(request, response, body);
  }
  const transport = sessions.get(request.headers["mcp-session-id"]) ?? (await createSession());
  return transport.handleRequest(request, response, body);
}

createServer((request, response) => {
  const chunks = [];
  request.on("data", (chunk) => chunks.push(chunk));
  request.on("end", () => routeRequest(request, response, JSON.parse(Buffer.concat(chunks))));
}).listen(Number(process.argv[2]), "127.0.0.1");
