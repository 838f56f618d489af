// A stdio server on the official TypeScript SDK, as the upstream of the gateway and of mcp-proxy.
import { Server } from "@modelcontextprotocol/server";
import { StdioServerTransport } from "@modelcontextprotocol/server/stdio";

const ECHO_TOOL = {
  name: "echo_safe",
  inputSchema: { type: "object", properties: { text: { type: "string" } } },
  annotations: { readOnlyHint: true },
};

const server = new Server({ name: "upstream", version: "1" }, { capabilities: { tools: {} } });
server.setRequestHandler("tools/list", () => ({ tools: [ECHO_TOOL] }));
server.setRequestHandler("tools/call", ({ params }) => ({
  content: [{ type: "text", text: params.arguments.text }],
}));
await server.connect(new StdioServerTransport());
