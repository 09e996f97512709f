"""Tasks as a Flyte user writes them. pyflyte-execute imports this module."""

import os
from pathlib import Path

from flytekit import FlyteFile, current_context, task
from flytekit.exceptions.user import FlyteRecoverableException


@task(retries=1, environment={"GREETING": "it's $HOME"})
def describe(x: int, weights: list[int]) -> tuple[int, FlyteFile]:
    checkpoint = current_context().checkpoint
    if x == 3 and checkpoint.read() != b"half done":
        checkpoint.write(b"half done")
        raise FlyteRecoverableException("try again")
    path = Path(current_context().working_directory, "note.txt")
    names = ("GREETING", "FLYTE_K8S_ARRAY_INDEX", "FLYTE_ATTEMPT_NUMBER", "FLYTE_INTERNAL_TASK_PROJECT")
    path.write_text(" ".join(os.environ[name] for name in names))
    return x * sum(weights), FlyteFile(str(path))


@task
def divide(x: int, total: int) -> int:
    return total // x


@task
def increment_on_retry(item: int) -> int:
    checkpoint = current_context().checkpoint
    if checkpoint.read() is None:
        checkpoint.write(b"1")
        raise FlyteRecoverableException("try again")
    return item + int(checkpoint.read())
