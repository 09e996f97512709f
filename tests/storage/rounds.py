"""A bare node on simulated pods, whose background work is done at once."""

from concurrent.futures import Future

from attrs import evolve

from arraynode import ArrayNode, ArraySpec, Status, Task
from arraynode.core.upstream import Outputs
from arraynode.testing import SimulatedPods

DOUBLE = Task(command=["double"], inputs={"x": "int"}, outputs={"y": "int"})


def at_once(call):
    future = Future()
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)
    return future


def double(spec, index, inputs):
    return {"y": inputs["x"] * 2}


def rows(*values):
    return ({"x": x} for x in values)


class Map:
    """Has a `spec` and a `status`, so it stands for its own saved map."""

    def __init__(self, folder, items, name="a", *, run=double, task=DOUBLE, fates=(), **fields):
        fields.setdefault("output_prefix", str(folder / name))
        self.spec = ArraySpec(name=name, task=task, items=items, **fields)
        self.status, self.fates = Status.initial(self.spec), dict(fates)
        self.pods = SimulatedPods(lambda index, attempt: self.fates.get(index, "succeed"), run=run)
        self.restart()

    def restart(self, background=at_once, **changes):
        self.spec = evolve(self.spec, **changes)
        self.node = ArrayNode(self.spec, executor=self.pods, clock=self.pods.clock)
        self.node._transfers = evolve(self.node._transfers, background=background)
        return self

    def round(self, **options):
        self.status = self.node.reconcile(self.status, **options).status
        self.pods.tick()
        return self.status

    def until(self, is_reached):
        for _ in range(500):
            if is_reached(self.status):
                return self
            self.round()
        raise AssertionError(self.status)

    def finish(self):
        return self.until(lambda status: status.done)

    def retry(self):
        self.fates.clear()
        self.status = self.node.retry(self.status).status
        return self

    def outputs(self, name="y", type="int"):
        size = None if self.spec.open else self.spec.size
        return Outputs(uid=self.spec.uid, name=name, type=type, size=size, read=lambda: self)

    @property
    def results(self):
        return list(self.node.results(self.status))

    @property
    def values(self):
        return [result.outputs and result.outputs["y"] for result in self.results]

    @property
    def end(self):
        return self.status.phase.name, self.status.reason

    @property
    def ran(self):
        return sorted(attempt.index for attempt in self.pods.launched)


def succeeded(count):
    return lambda status: sum(each.phase.name == "SUCCEEDED" for each in status.subtasks()) >= count
