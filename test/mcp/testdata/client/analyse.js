// Uploads a CSV, analyses it across three calls, and saves the chart that comes back.
//
//   node analyse.js CHART.png stdio COMMAND [ARGUMENT...]
//   node analyse.js CHART.png http URL KEY IDENTITY
import { writeFileSync } from "node:fs";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [chartFile, kind, target, ...rest] = process.argv.slice(2);
const transport =
  kind === "stdio"
    ? new StdioClientTransport({ command: target, args: rest })
    : new StreamableHTTPClientTransport(new URL(target), {
        requestInit: { headers: { Authorization: `Bearer ${rest[0]}`, "X-Runbox-Identity": rest[1] } },
      });
const client = new Client({ name: "analyse", version: "1" });
await client.connect(transport);

async function call(name, args) {
  const options = { onprogress() {}, resetTimeoutOnProgress: true };
  const { content, isError } = await client.callTool({ name, arguments: args }, undefined, options);
  if (isError) throw new Error(`${name}: ${content[0].text}`);
  console.log(content[0].text.trim());
  return content;
}
const step = (code) => call("run_code", { code, repl: "main", timeout_seconds: 300 });

console.log((await client.listTools()).tools.map((tool) => tool.name).join(" "));
await call("write_file", { path: "sales.csv", content: "city,units\nOslo,3\nLima,5\nOslo,4\nPune,2\nLima,6\n" });
await step("import pandas as pd\nsales = pd.read_csv('sales.csv')\nsales.shape");
await step("totals = sales.groupby('city').units.sum()\ntotals.to_dict()");
const content = await step("import matplotlib.pyplot as plt\ntotals.plot.bar(title='Units by city', rot=0)\nplt.show()");

const images = content.filter((part) => part.type === "image");
console.log(images.map((image) => image.mimeType).join(" "));
writeFileSync(chartFile, Buffer.from(images[0].data, "base64"));
await client.close();
