"""A Celery worker for the subscription `tasks`. The gateway retries what fails."""

import os

from celery import Celery
from kombu import Queue

app = Celery(broker=os.environ["AMQP_URL"].replace("amqp://", "pyamqp://"))
app.conf.update(
    # The queue is the gateway's to declare. Its type tells Celery how to prefetch from it.
    task_queues=[Queue("tasks", no_declare=True, queue_arguments={"x-queue-type": "quorum"})],
    # By default Celery acks a task before it runs, and also if it fails or its process dies.
    task_acks_late=True,
    task_acks_on_failure_or_timeout=False,
    task_reject_on_worker_lost=True,
    worker_enable_remote_control=False,
)


@app.task(name="charge")
def charge(order_id: int, cents: int) -> None:
    if cents <= 0:
        raise ValueError("cents must be positive")
    print(f"charged order {order_id}", flush=True)


if __name__ == "__main__":
    app.conf.worker_redirect_stdouts = False
    app.worker_main(["--quiet", "worker", "--pool=threads", "--without-gossip", "--without-mingle"])
