import java.io.PrintStream;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.util.HexFormat;
import java.util.Map;
import java.util.stream.IntStream;
import software.amazon.awssdk.core.SdkBytes;
import software.amazon.awssdk.services.sqs.SqsClient;
import software.amazon.awssdk.services.sqs.model.MessageAttributeValue;
import software.amazon.awssdk.services.sqs.model.QueueDoesNotExistException;
import software.amazon.awssdk.services.sqs.model.SendMessageBatchRequestEntry;

/**
 * Sends, receives and deletes messages with the AWS SDK for Java, which checks the MD5 digests of
 * bodies and attributes. It prints one line for each message. Its arguments are the endpoint and a
 * new queue's name.
 */
public class RoundTrip {
  private static final int MESSAGES = 10;

  public static void main(String[] arguments) {
    var name = arguments[1];
    var out = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    try (var sqs = SqsClient.builder().endpointOverride(URI.create(arguments[0])).build()) {
      try {
        sqs.getQueueUrl(request -> request.queueName(name));
        throw new IllegalStateException("the queue exists already");
      } catch (QueueDoesNotExistException expected) {
        System.err.println(expected.getMessage());
      }
      var fifo = Map.of("FifoQueue", "true", "ContentBasedDeduplication", "true");
      var queue = sqs.createQueue(request -> request.queueName(name).attributesWithStrings(fifo)).queueUrl();

      var entries = IntStream.range(0, MESSAGES).mapToObj(RoundTrip::entry).toList();
      var failed = sqs.sendMessageBatch(request -> request.queueUrl(queue).entries(entries)).failed();
      if (!failed.isEmpty()) {
        throw new IllegalStateException("not sent: " + failed);
      }

      for (int left = MESSAGES; left > 0; ) {
        var received = sqs.receiveMessage(
            request -> request.queueUrl(queue).maxNumberOfMessages(4).waitTimeSeconds(20).messageAttributeNames("All"));
        for (var message : received.messages()) {
          var raw = message.messageAttributes().get("raw").binaryValue().asByteArray();
          out.println(message.body() + " " + HexFormat.of().formatHex(raw));
          sqs.deleteMessage(request -> request.queueUrl(queue).receiptHandle(message.receiptHandle()));
          left--;
        }
      }
    }
  }

  private static SendMessageBatchRequestEntry entry(int n) {
    var raw = SdkBytes.fromByteArray(new byte[] {(byte) 0xff, (byte) n});
    return SendMessageBatchRequestEntry.builder()
        .id(Integer.toString(n))
        .messageBody("<\u00e9" + n + ">")
        .messageGroupId("acme")
        .messageAttributes(Map.of(
            "raw", MessageAttributeValue.builder().dataType("Binary").binaryValue(raw).build(),
            "Price", MessageAttributeValue.builder().dataType("Number.eur").stringValue("1.5").build()))
        .build();
  }
}
