"""One job of a function's map, as a command: it makes the calls in one file, and answers them in another."""

import os
import pickle
import shutil
import sys
from pathlib import Path

from arraynode.functions.worker.pool import WorkerPool
from copilot.formats.calls import Kind, Message, append_block

ANSWERS = "answers"
"""The file's name in the checkpoint, where a job that is cut short leaves the answers so far."""
_TURN_SECONDS = 0.05


def main() -> None:
    # The worker too must run this zip file's code, and not another release that the image has.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (sys.argv[0], os.environ.get("PYTHONPATH"))))
    settings, calls = (pickle.loads(Path(path).read_bytes()) for path in sys.argv[1:3])
    pool = WorkerPool(settings, lambda indexes: [calls[index][1] for index in indexes])
    for index, (attempt, _) in calls.items():
        pool.add(range(index, index + 1), attempt)
    so_far = Path(os.environ["ARRAYNODE_CHECKPOINT"], ANSWERS)
    with open(so_far, "wb") as file:
        messages: list[Message] = []
        while not (pool.is_idle or any(message.kind == Kind.REFUSED for message in messages)):
            append_block(file, messages := _echoed(pool.turn(_TURN_SECONDS)))
        append_block(file, _echoed(pool.close()))
    shutil.copyfile(so_far, sys.argv[3])


def _echoed(messages: list[Message]) -> list[Message]:
    """The caller gets prints when the job ends. Until then they are in the job's own log."""
    for message in messages:
        if message.kind in (Kind.STDOUT, Kind.STDERR):
            stream = sys.stdout if message.kind == Kind.STDOUT else sys.stderr
            stream.buffer.write(message.body)
            stream.flush()
    return messages
