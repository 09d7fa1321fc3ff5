// Handles messages with sqs-consumer until it has finished a given number, and prints each body.
// It fails the message "3" once.
import { SQSClient } from "@aws-sdk/client-sqs";
import { Consumer } from "sqs-consumer";

const [endpoint, queueUrl, count] = process.argv.slice(2);
let finished = 0;

const consumer = Consumer.create({
  sqs: new SQSClient({ endpoint }),
  queueUrl,
  suppressFifoWarning: true,
  messageSystemAttributeNames: ["ApproximateReceiveCount"],
  visibilityTimeout: 600,
  terminateVisibilityTimeout: true,
  async handleMessage(message) {
    const receives = message.Attributes.ApproximateReceiveCount;
    console.log(`${message.Body} ${receives}`);
    if (message.Body === "3" && receives === "1") {
      throw new Error("try again");
    }
    return message;
  },
});

consumer.on("message_processed", () => {
  finished += 1;
  if (finished === Number(count)) {
    consumer.stop({ abort: true });
  }
});
consumer.on("error", (error) => {
  console.error(error);
  process.exit(1);
});
consumer.start();
