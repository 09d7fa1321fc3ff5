"""A Celery application. CELERY_BROKER_URL names its broker, and RESULTS a file for its tasks."""

import os
from pathlib import Path

from celery import Celery

app = Celery("tasks")


@app.task(bind=True, name="record", acks_late=True)
def record(task, number):
    """Appends a number to the file. For 3, it first asks to be retried."""
    if number == 3 and task.request.retries == 0:
        raise task.retry(countdown=0)
    with Path(os.environ["RESULTS"]).open("a") as results:
        print(number, file=results)
