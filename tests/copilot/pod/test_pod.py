import signal

import pytest

from copilot import storage
from copilot.job.control import Stopped
from copilot.pod import batch
from copilot.pod.batch import BatchControl
from copilot.pod.plan import PodPlan
from copilot.pod.pod import PodLife


def test_a_pod_waits_for_as_long_as_its_transfer_gets_further(monkeypatch):
    distances = [1, 2, 3, 3, 3, 3]

    def transfer():
        error = storage.StorageUnavailable()
        error.bytes_moved = distances.pop(0)
        raise error

    times = {"start_seconds": 1, "grace_seconds": 1, "storage_seconds": 2}
    pod = PodLife(PodPlan(prefix="p", command=["true"], outputs={}, attempts=[], containers=[], **times))
    control = BatchControl(pod)
    monkeypatch.setattr(signal, "alarm", lambda _: 0)
    monkeypatch.setattr(control, "pause", lambda _: None)
    # Each try takes a second.
    monkeypatch.setattr(batch, "time", type("Clock", (), {"monotonic": lambda: -len(distances)}))
    with pytest.raises(Stopped):
        control.retry(transfer)
    control.close()
    assert (distances, pod.reason.exit_code) == ([3], 3)
