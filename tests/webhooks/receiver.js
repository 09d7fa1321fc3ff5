// Prints its port, and then accepts the webhooks that are signed with the secret in its argument.

import { createServer } from "node:http";
import { buffer } from "node:stream/consumers";
import { Webhook, WebhookVerificationError } from "standardwebhooks";

const webhook = new Webhook(process.argv[2]);

const server = createServer(async (request, response) => {
  try {
    webhook.verify(await buffer(request), request.headers);
    response.writeHead(204).end();
  } catch (error) {
    response.writeHead(error instanceof WebhookVerificationError ? 401 : 500).end();
  }
});
server.listen(0, "127.0.0.1", () => console.log(String(server.address().port)));
