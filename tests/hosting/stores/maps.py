"""Saved maps for the tests of stores."""

from attrs import evolve

from arraynode import ArraySpec, MapPhase, SavedMap, Status, Task


def new(uid="m", size=3, *, done=False):
    task, items = Task(command=["true"], inputs={"x": "int"}), {"x": list(range(size))}
    spec = ArraySpec(name="m", uid=uid, task=task, items=items, output_prefix="/unused")
    status = evolve(Status.initial(spec), done=done, phase=MapPhase.ABORTED if done else MapPhase.PENDING)
    return SavedMap(spec=ArraySpec.from_dict(spec.to_dict()), status=status, submitted={"size": size})


def after_a_round(saved):
    return evolve(saved, status=evolve(saved.status, revision=saved.status.revision + 1))


def expect_the_sample(store):
    assert (store.uids(), store.unfinished()) == (["ended", "new"], ["new"])
    assert store.read("ended") == evolve(new("ended", done=True), abort_reason="enough")
    store.write(after_a_round(new("new")), replacing=new("new"))
    assert store.status("new").revision == 1
