"""A task that notes each of its executions, so that a test counts them without asking arraynode."""

import os
import time


def square(n: int, folder: str) -> None:
    """The result is printed, since on pods a declared output would cost requests to S3 for each item."""
    with open(f"{folder}/executions", "a") as executions:
        executions.write(f"{n} {os.environ.get('HOME')}\n")
    if os.path.exists(f"{folder}/slow-{n}"):
        time.sleep(1)
    while os.path.exists(f"{folder}/hold-{n}"):
        time.sleep(0.05)
    if os.path.exists(f"{folder}/break-{n}"):
        raise ValueError(n)
    print(n * n)
