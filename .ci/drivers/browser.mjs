// Opens a page in headless Chromium and acts as a web chat app, which only POSTs with fetch.
// Input lines are {url, token, method, params}. Output lines are {status, body} or {error}.
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

const [executablePath, pageUrl] = process.argv.slice(2);
const args = ["--disable-background-networking", "--host-resolver-rules=MAP chat.test 127.0.0.1"];
const browser = await chromium.launch({ executablePath, args });
const page = await browser.newPage();
await page.goto(pageUrl);

async function sendRequest({ url, token, method, params }) {
  const headers = {
    Authorization: `Bearer ${token}`,
    "Content-Type": "application/json",
    Accept: "application/json, text/event-stream",
    ...(window.sessionId && { "Mcp-Session-Id": window.sessionId }),
  };
  const body = JSON.stringify({ jsonrpc: "2.0", id: 1, method, params });
  try {
    const response = await fetch(url, { method: "POST", headers, body });
    window.sessionId ??= response.headers.get("Mcp-Session-Id");
    return { status: response.status, body: await response.json() };
  } catch (error) {
    return { error: error.message };
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await page.evaluate(sendRequest, JSON.parse(line))));
}
await browser.close();
