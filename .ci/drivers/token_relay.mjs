// Adds the token to each request, because the conformance suite has no option for it.
// token_relay.mjs PORT GATEWAY_PORT TOKEN
import { createServer, request } from "node:http";

const [port, gatewayPort, token] = process.argv.slice(2);

function forwardRequest(incoming, outgoing) {
  const forwarded = request({
    host: "127.0.0.1",
    port: gatewayPort,
    method: incoming.method,
    path: incoming.url,
    headers: { ...incoming.headers, authorization: `Bearer ${token}` },
  });
  forwarded.on("response", (response) => {
    outgoing.writeHead(response.statusCode, response.headers);
    // An SSE client waits for the headers, and the first event may come much later.
    outgoing.flushHeaders();
    response.pipe(outgoing);
  });
  forwarded.on("error", () => outgoing.destroy());
  // A client cancels a stream by closing the connection, so propagate the close.
  outgoing.on("close", () => forwarded.destroy());
  incoming.pipe(forwarded);
}

createServer(forwardRequest).listen(Number(port), "127.0.0.1");
