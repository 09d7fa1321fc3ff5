// Sends, receives and deletes messages with the AWS SDK for Go, which checks their MD5 digests.
// It prints one line for each message. Its arguments are the endpoint and a new queue's name.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strconv"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"
)

const messages = 10

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	ctx := context.Background()
	client := sqs.NewFromConfig(must(config.LoadDefaultConfig(ctx, config.WithBaseEndpoint(os.Args[1]))))
	name := aws.String(os.Args[2])

	_, err := client.GetQueueUrl(ctx, &sqs.GetQueueUrlInput{QueueName: name})
	if missing := new(*types.QueueDoesNotExist); !errors.As(err, missing) {
		log.Fatalf("expected QueueDoesNotExist, got %v", err)
	}
	queue := must(client.CreateQueue(ctx, &sqs.CreateQueueInput{
		QueueName:  name,
		Attributes: map[string]string{"FifoQueue": "true", "ContentBasedDeduplication": "true"},
	})).QueueUrl

	var entries []types.SendMessageBatchRequestEntry
	for n := range messages {
		entries = append(entries, types.SendMessageBatchRequestEntry{
			Id:             aws.String(strconv.Itoa(n)),
			MessageBody:    aws.String(fmt.Sprintf("<é%d>", n)),
			MessageGroupId: aws.String("acme"),
			MessageAttributes: map[string]types.MessageAttributeValue{
				"raw": {DataType: aws.String("Binary"), BinaryValue: []byte{0xff, byte(n)}},
			},
		})
	}
	sent := must(client.SendMessageBatch(ctx, &sqs.SendMessageBatchInput{QueueUrl: queue, Entries: entries}))
	if len(sent.Failed) > 0 {
		log.Fatalf("not sent: %s", *sent.Failed[0].Message)
	}

	for left := messages; left > 0; {
		received := must(client.ReceiveMessage(ctx, &sqs.ReceiveMessageInput{
			QueueUrl:              queue,
			MaxNumberOfMessages:   4,
			WaitTimeSeconds:       20,
			MessageAttributeNames: []string{"All"},
		}))
		for _, message := range received.Messages {
			fmt.Printf("%s %x\n", *message.Body, message.MessageAttributes["raw"].BinaryValue)
			must(client.DeleteMessage(ctx, &sqs.DeleteMessageInput{QueueUrl: queue, ReceiptHandle: message.ReceiptHandle}))
			left--
		}
	}
}
