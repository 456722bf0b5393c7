// The TypeScript SDK's client: `typescript_mcp_client.mjs CALLS COMMAND...` prints each call's result.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

const [calls, command, ...args] = process.argv.slice(2);
const client = new Client({ name: "test", version: "1" });
await client.connect(new StdioClientTransport({ command, args }));
// Once it has the list, the client checks results against their output schemas.
await client.listTools();
for (const call of JSON.parse(calls)) {
  console.log(JSON.stringify(await client.callTool(call)));
}
await client.close();
