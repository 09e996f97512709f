import pytest
from attrs import evolve

from arraynode import ArraySpec, PodOptions, Task
from arraynode.document.changes import changed

TASK = Task(command=["echo", "{{x}}"], inputs={"x": "int"})
POD = PodOptions(image="tools:1", resources={"cpu": "1", "memory": "1Gi"}, max_memory="4Gi")
SPEC = ArraySpec(name="m", task=TASK, items={"x": [1, 2]}, output_prefix="out", pod=POD, min_successes=1)


def test_what_is_not_named_stays():
    assert changed(SPEC) == SPEC
    assert changed(SPEC, retries=2, timeout_seconds=5) == evolve(SPEC, retries=2, timeout_seconds=5)
    assert changed(SPEC, command=["true"]).task == evolve(TASK, command=["true"])
    assert changed(SPEC, image="tools:2").pod == evolve(POD, image="tools:2")


def test_variables_and_secrets_add_to_those_of_the_pod():
    pod = changed(changed(SPEC, env={"A": "a", "B": "b"}, secrets=["s"]), env={"B": "c"}, secrets=["t"]).pod
    assert (pod.env, pod.secrets) == ({"A": "a", "B": "c"}, ("s", "t"))


def test_a_map_with_no_pods_has_no_memory_to_change():
    with pytest.raises(ValueError, match=r"^memory is for pods"):
        changed(evolve(SPEC, pod=None), memory="1Gi")


def test_one_threshold_replaces_the_other():
    assert changed(SPEC, min_success_ratio=1).threshold == 2


@pytest.mark.parametrize(("memory", "cap"), [("2Gi", "4Gi"), ("8Gi", None)])
def test_more_memory_drops_only_a_cap_that_it_has_passed(memory, cap):
    pod = changed(SPEC, memory=memory).pod
    assert (pod.resources, pod.max_memory) == ({"cpu": "1", "memory": memory}, cap)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"retrys": 1}, "'retrys' is nothing that a map can change; these are: .*retries"),
        ({"batch": 2}, "batch is fixed"),
        ({"namespace": "other"}, "namespace is fixed"),
        ({"retries": -1}, "retries must be a whole number"),
        ({"memory": "lots"}, "memory must be a quantity"),
        ({"memory": "8Gi", "max_memory": "2Gi"}, "the cap on memory must be from 8Gi"),
        ({"task": evolve(TASK, inputs={"x": "str"})}, "no other types"),
        ({"task": evolve(TASK, outputs={"y": "int"})}, "no other types"),
        ({"task": None}, "no other types"),
        ({"secrets": "keys"}, "secrets must be a list"),
        ({"pod": None}, "pod is fixed"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        changed(SPEC, **changes)
