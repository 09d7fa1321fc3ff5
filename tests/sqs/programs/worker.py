"""A worker on boto3 that moves to the next node on an error: worker.py QUEUE LOG HANG ADDRESS...

It appends a line to LOG for each message that it handles. Once it has handled HANG messages (0 for
never), it prints "hanging" and stops with the rest of its messages in flight.
"""

import itertools
import json
import signal
import sys
from pathlib import Path

from botocore.exceptions import BotoCoreError, ClientError

from support import Queue, connect

name, log_path, hang_after, *addresses = sys.argv[1:]
handled = itertools.count(1)

with Path(log_path).open("ab", buffering=0) as log:
    for sqs in itertools.cycle([connect(address) for address in addresses]):
        try:
            queue = Queue(sqs, name)
            while True:
                messages = queue.receive(WaitTimeSeconds=5)
                for message in messages:
                    log.write(json.dumps(message).encode() + b"\n")
                    if next(handled) == int(hang_after):
                        print("hanging", flush=True)
                        signal.pause()
                if messages:
                    handles = [{"ReceiptHandle": it["ReceiptHandle"]} for it in messages]
                    queue.batch("delete_message_batch", handles)
        except (BotoCoreError, ClientError) as error:
            print(error, file=sys.stderr)
