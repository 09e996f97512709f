"""Drives a real LocalExecutor by hand, as a node would."""

import psutil

from arraynode.core.jobs import Attempt, Job, Stage
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.task import Task
from arraynode.node import ArrayNode
from arraynode.storage.records.archive import Archive
from tests.storage.driving import stage
from tests.waiting import until


def make_spec(prefix, command, *, items=(0, 1, 2, 3), kind="int", outputs=None, keep_going=True, **policy):
    """A command given as one string is a shell script."""
    argv = ["sh", "-c", command] if isinstance(command, str) else command
    spec = ArraySpec(
        name="test",
        task=Task(command=argv, inputs={"item": kind}, outputs=outputs or {}),
        items={"item": list(items)},
        output_prefix=str(prefix),
        keep_going=keep_going,
        **policy,
    )
    stage(spec)
    return spec


def job(*indexes, number=0, started=False):
    return Job(tuple(Attempt(index, number) for index in indexes), started=started)


def reach(executor, spec, one, stage=Stage.ENDED):
    until(lambda: executor.observe(spec).jobs[one.key].stage is stage)
    return executor.observe(spec).jobs[one.key]


def run(executor, spec, index=0, *, inherited=False):
    executor.launch(spec, job(index), inherited=inherited)
    return reach(executor, spec, job(index)).outcomes[index]


def drive(executor, spec):
    """Run the whole map under a node, and return its last status."""
    node, statuses = ArrayNode(spec, executor=executor), [Status.initial(spec)]
    until(lambda: statuses.append(node.reconcile(statuses[-1]).status) or statuses[-1].done)
    return statuses[-1]


def record(spec, index=0):
    with Archive(spec.output_prefix) as archive:
        return archive.record(index, 0)


def log(spec, stream="stdout", index=0):
    with Archive(spec.output_prefix) as archive:
        return b"".join(archive.log(index, 0, stream))


def process_in(path):
    """The process whose id a task writes to this file."""
    until(lambda: path.exists() and path.read_text().endswith("\n"))
    return psutil.Process(int(path.read_text()))
