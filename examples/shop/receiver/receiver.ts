// Stands for a customer's server. It knows nothing of Keylane, and checks each webhook with a standard library.

import { readFileSync } from "node:fs";
import { createServer, type IncomingMessage } from "node:http";
import { buffer } from "node:stream/consumers";
import { Webhook } from "standardwebhooks";

interface Sale {
  type: "priced" | "reminder";
  order: number;
  cents: number;
}

const [port, secretFile] = process.argv.slice(2);
if (!port || !secretFile) throw new Error("usage: receiver PORT SECRET_FILE");
const webhook = new Webhook(readFileSync(secretFile, "utf8").trim());

async function receive(request: IncomingMessage): Promise<void> {
  const headers = request.headers as Record<string, string>;
  const sale = webhook.verify(await buffer(request), headers) as Sale;
  const customer = decodeURIComponent(headers["keylane-key"] ?? "");
  // A webhook may come again, with the same id. A receiver that acts on one should skip the ids that it has seen.
  console.log(`receiver  ${customer} order ${sale.order} ${sale.type}: ${sale.cents} cents (${headers["webhook-id"]})`);
}

createServer((request, response) => {
  receive(request).then(
    () => response.writeHead(204).end(),
    (error: unknown) => {
      console.error(`receiver  refuses a request: ${String(error)}`);
      response.writeHead(400).end();
    },
  );
}).listen(Number(port), "127.0.0.1");
