import pytest
from prometheus_client import CollectorRegistry

from arraynode.controller.monitoring import MapMetrics
from arraynode.controller.waits import reason_of
from arraynode.kube.client import ApiError, NoLogin, Unreachable
from arraynode.kube.refusals import read_create_error
from copilot.storage_errors import StorageUnavailable


def refused(error):
    return read_create_error(error, "n").reason


@pytest.mark.parametrize(
    ("waiting", "reason"),
    [
        (refused(ApiError(403, {"reason": "Forbidden", "message": "exceeded quota: storage"})), "Quota"),
        (refused(ApiError(401, {})), "Login"),
        (refused(ApiError(503, {})), "Cluster"),
        (refused(NoLogin("the plugin failed")), "Login"),
        (refused(Unreachable("no route")), "Cluster"),
        (StorageUnavailable.reason, "Storage"),
        ("s3://b/x waits for a new login: the credentials are absent", "Login"),
        ("the SlotPool agent has no free slot", "Pool"),
        ("every agent for task type 'q' is down: a at b", "Agent"),
        ("the image storage cannot be pulled", "Image"),
        ("anything else", "Other"),
    ],
)
def test_a_wait_has_one_of_a_few_reasons(waiting, reason):
    assert reason_of(waiting) == reason


def test_the_metrics_follow_a_map_from_adoption_through_a_retry_to_its_deletion():
    now, registry = 0, CollectorRegistry()
    registry.register(metrics := MapMetrics(lambda: now))

    def note(**status):
        metrics.note({"metadata": {"uid": "u", "namespace": "n"}, "status": {"total": 9, **status}})

    def values(name, label):
        samples = [sample for metric in registry.collect() for sample in metric.samples if sample.value]
        return {each.labels[label]: each.value for each in samples if each.name == f"arraynode_{name}"}

    note(phase="Running", succeeded=2, pending=7, waiting="not scheduled: no node")
    now = 5
    assert values("waiting_seconds_total", "reason") == {"Unschedulable": 5}
    now = 7
    note(phase="Failed", succeeded=5, failed=3)
    assert values("maps_by_phase", "phase") == {"Failed": 1}
    note(phase="Running", succeeded=5, pending=4)
    note(phase="Succeeded", succeeded=9)
    now = 99
    metrics.forget(["u"])
    assert values("items_total", "outcome") == {"succeeded": 7, "failed": 3, "aborted": 1}
    assert values("waiting_seconds_total", "reason") == {"Unschedulable": 7}
    assert values("maps_by_phase", "phase") == {}
