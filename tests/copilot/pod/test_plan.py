import os
import shutil
from pathlib import Path

import pytest
from attrs import evolve

from copilot.pod import plan as plan_module
from copilot.pod.plan import decode_plan

SAMPLES = Path(__file__).parents[2] / "samples/pod-plan"
V1 = (SAMPLES / "v1.json").read_text()


def test_only_a_plan_of_version_1_takes_fields_from_the_environment(monkeypatch):
    bare = decode_plan(V1)
    assert (bare.command, bare.uid, bare.follows_success) == (["echo", "{{item}}"], None, False)
    monkeypatch.setenv("ARRAYNODE_MAP_UID", "map")
    monkeypatch.setenv("ARRAYNODE_FOLLOWS_SUCCESS", "1")
    whole = evolve(bare, uid="map", follows_success=True)
    assert (decode_plan(V1), decode_plan(bare.encode())) == (whole, bare)
    monkeypatch.setenv("ARRAYNODE_MAP_UID", "other")
    assert decode_plan(whole.encode()) == whole


def test_a_plan_of_version_2_has_one_slot():
    plan = decode_plan((SAMPLES / "v2.json").read_text())
    assert (plan.uid, plan.timeout_seconds, plan.attempts, plan.slots) == ("map", 5, [[0, 0]], 1)


def test_a_plan_of_version_3_may_be_a_workers():
    plan = decode_plan((SAMPLES / "v3.json").read_text())
    assert (plan.worker, plan.slots, plan.life_seconds, plan.slot_variables) == (
        7,
        4,
        3600,
        {"GPU": "{{slot}}"},
    )


def test_a_plan_of_version_4_may_name_a_function():
    plan = decode_plan((SAMPLES / "v4.json").read_text())
    assert (plan.function, plan.command) == ("5e1f", [])


def test_a_plan_of_version_5_may_take_the_timeout_from_an_input():
    plan = decode_plan(text := (SAMPLES / "v5.json").read_text())
    assert (plan.timeout_seconds, plan.encode()) == ("{{limit}}", text)


@pytest.mark.cluster
@pytest.mark.parametrize("first", ["wrapper", "copilot"])
def test_a_pod_of_version_2_runs_with_todays_copilot(rig, monkeypatch, first):
    monkeypatch.setattr(plan_module, "USUAL_VERSION", 2)
    rig.set_up(["printenv", "log.level", "ARRAYNODE_INDEX"], "ab")
    shutil.rmtree(rig.folder / "shared/wrappers")
    shutil.copy(SAMPLES / "v2-wrapper.sh", rig.folder / "shared/wrapper.sh")
    (pipes := rig.folder / "shared/containers/task").mkdir(parents=True)
    for name in ("orders", "reports", "lifeline"):
        os.mkfifo(pipes / name)
    starts = {"wrapper": lambda: rig.wrapper(**{"log.level": "high"}), "copilot": rig.copilot}
    processes = [starts.pop(first)()]
    rig.wait_for(pipes / f"{first}-came")
    processes.append(starts.popitem()[1]())
    assert [process.wait() for process in processes] == [0, 0]
    assert (rig.stored_log("stdout", 1), rig.text("task.log")) == ("high\n1\n", "high\n0\nhigh\n1\n")
