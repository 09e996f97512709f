from unittest.mock import Mock

import pytest
from prometheus_client import CollectorRegistry

from arraynode.controller.monitoring import MapMetrics
from arraynode.controller.pools.grants import _why_waiting
from arraynode.controller.waits import reason_of
from arraynode.core.step import SUSPENDED
from arraynode.executors.kubernetes.reading import read_pod
from arraynode.executors.table.actions import wait_for
from arraynode.kube.client import ApiError, NoLogin, Unreachable
from arraynode.kube.credentials import SLOW_PLUGIN
from arraynode.kube.refusals import read_create_error
from copilot.limits.refusals import Refusal, RefusalKind
from copilot.storage.errors import OUTAGE, StorageUnavailable, error_for, note_login_has_worked
from tests.kube.api_server import captured_pod


def refused(error):
    return read_create_error(error, "n").reason


def forbidden(message, code=403):
    return refused(ApiError(code, {"reason": "Forbidden", "message": message}))


@pytest.mark.parametrize(
    ("waiting", "reason"),
    [
        (refused(ApiError(403, {"reason": "Forbidden", "message": "exceeded quota: storage"})), "Quota"),
        (refused(ApiError(401, {})), "Login"),
        (refused(ApiError(503, {})), "Cluster"),
        (refused(NoLogin("the plugin failed")), "Login"),
        (refused(Unreachable("no route")), "Cluster"),
        (refused(Unreachable(SLOW_PLUGIN)), "Login"),
        (refused(ApiError(429, {})), "Cluster"),
        (forbidden("error looking up service account n/storage: not found"), "Cluster"),
        (forbidden('cannot create resource "pods"'), "Cluster"),
        (forbidden("failed calling webhook", 500), "Cluster"),
        (forbidden("admission webhook denied", 400), "Cluster"),
        (wait_for(StorageUnavailable()).reason, "Storage"),
        (wait_for(OSError(28, "full"), "records cannot be stored").reason, "Storage"),
        (str(error_for(OUTAGE, "s3://b/x", "no route")), "Storage"),
        (SUSPENDED, "Suspended"),
        ("every agent for task type 'q' is down: a at b", "Agent"),
        ("the image storage cannot be pulled", "Image"),
        ("anything else", "Other"),
    ],
)
def test_a_wait_has_one_of_a_few_reasons(waiting, reason):
    assert reason_of(waiting) == reason


def test_a_wait_for_a_storage_login_is_a_login_in_both_its_wordings():
    note_login_has_worked("waits://b")
    error = error_for(Refusal(RefusalKind.LOGIN, "expired"), "waits://b/x", "")
    assert [reason_of(str(error)), reason_of(error.reason)] == ["Login", "Login"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("create-container-config-error", "Container"),
        ("err-image-never-pull", "Image"),
        ("image-pull-back-off", "Image"),
        ("scheduling-gated", "SchedulingGated"),
        ("unschedulable-insufficient-cpu", "Unschedulable"),
        ("unschedulable-node-selector", "Unschedulable"),
    ],
)
def test_the_wait_of_a_captured_pod_has_its_reason(name, reason):
    assert reason_of(read_pod(captured_pod(name)).state.waiting) == reason


def test_the_waits_for_a_lost_pod_and_a_pool_have_their_reasons():
    lost = read_pod(captured_pod("terminating")).state.lost
    assert reason_of(f"{lost.name} {lost.reason}") == "LostPod"
    pools = [Mock(resource=resource, is_counted=True) for resource in (None, {})]
    assert [reason_of(_why_waiting("agent", pool, Mock(held=0))) for pool in pools] == ["Pool", "Pool"]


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
