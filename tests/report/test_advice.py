from types import SimpleNamespace

import pytest
from attrs import evolve

from arraynode import ArraySpec, MapPhase, Status, SubtaskPhase, Usage
from arraynode.report.advice import advise


def advice(resources, mebibytes=(100,) * 8, cpus=1.0, slots=None, phase=MapPhase.SUCCEEDED, cause=None):
    status = evolve(Status.initial(ArraySpec(name="a", size=len(mebibytes))), phase=phase)
    if cause:
        failed = status.columns.phase.put({0: SubtaskPhase.FAILED.value})
        status = evolve(status, columns=evolve(status.columns, phase=failed), causes=(cause,))
    spec = SimpleNamespace(
        pod=SimpleNamespace(resources=resources, max_memory=resources.get("cap")), slots=slots
    )
    usages = [Usage(10, 10 * cpus, each and each << 20) for each in mebibytes]
    return [each.partition(",")[0] for each in advise(spec, status, usages)]


@pytest.mark.parametrize(
    ("resources", "others", "expected"),
    [
        ({}, {}, []),
        ({"memory": "256Mi", "cpu": "1"}, {}, []),
        ({"memory": "8Gi", "cpu": "4"}, {}, ["--memory 192Mi", "--cpu 1"]),
        ({"memory": "8Gi", "cpu": "4"}, {"phase": MapPhase.RUNNING}, []),
        ({"memory": "8Gi"}, {"mebibytes": [100, None, None]}, []),
        ({"memory": "105Mi", "cpu": "1"}, {"cpus": 3.8}, ["--memory 192Mi", "--cpu 4"]),
        ({"memory": "1Gi", "cpu": "4"}, {"slots": 4}, []),
        ({"memory": "400Mi", "cpu": "1"}, {"slots": 4, "cpus": 0.25}, ["--memory 640Mi", "--cpu 4"]),
        ({"memory": "1Gi"}, {"slots": 4, "mebibytes": [500, 10, 10, 10, 10]}, []),
        ({"memory": "64Mi", "cap": "1Gi"}, {}, []),
        ({"memory": "64Mi", "cap": "1Gi"}, {"cause": "out of memory"}, ["--max-memory 2Gi"]),
        ({"cpu": "250m"}, {"cpus": 0.25}, ["--cpu 1"]),
        ({"memory": "1Gi"}, {"phase": MapPhase.FAILED, "cause": "out of memory"}, ["--memory 2Gi"]),
        ({"memory": "1Gi"}, {"phase": MapPhase.FAILED, "cause": "exit code 1"}, []),
        ({"memory": "{{mem}}", "cpu": "{{n}}"}, {}, []),
        ({"memory": "{{m}}"}, {"cause": "out of memory"}, ["raise {{m}} in the rows that ran out of memory"]),
    ],
)
def test_only_a_request_that_is_far_off_gets_advice(resources, others, expected):
    assert advice(resources, **others) == expected
