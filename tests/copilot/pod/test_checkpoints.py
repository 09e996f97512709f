import os
import signal
import tarfile
from pathlib import Path

import pytest

from copilot.formats.records import Commit, read_record

pytestmark = pytest.mark.cluster

SAMPLE = Path(__file__).parents[2] / "samples/checkpoint/v1.tar"
ENTER = 'here=$PWD; cd "$ARRAYNODE_CHECKPOINT"; '


def stored(rig, index=0):
    return Path(rig.prefix, str(index), "checkpoint.tar")


def store(rig, data):
    stored(rig).parent.mkdir(parents=True)
    stored(rig).write_bytes(data)


def contents(rig):
    with tarfile.open(stored(rig)) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def test_each_item_of_a_batch_gets_its_own_files_back_and_a_commit_removes_them(rig):
    deep = "é " + "x" * 120
    leave = (
        f"mkdir -p 'a/{deep}' empty; echo {{{{item}}}} > 'a/{deep}/f'; chmod 700 'a/{deep}/f';"
        f"ln 'a/{deep}/f' hard; ln -s /no/where link; mkfifo pipe; exit 1"
    )
    assert rig.run(ENTER + leave, "ab") == (1, 0)
    look = "test -x hard && cat a/*/f hard && readlink link && ls"
    assert rig.run(ENTER + look, "ab", attempts=[(0, 1), (1, 1)]) == (0, 0)
    for index, item in enumerate("ab"):
        printed = rig.record(index, 1).stdout.split()
        assert printed == [item, item, "/no/where", "a", "empty", "hard", "link"]
        assert (rig.record(index, 1), stored(rig, index).exists()) == (Commit({}), False)


@pytest.mark.parametrize("how", ["told to stop", "timed out", "killed"])
def test_what_a_task_has_left_by_its_end_is_saved(rig, how):
    script = "trap 'sleep 0.3; echo 2 > n; exit' TERM; echo 1 > n; echo $$ > $here/pid; touch $here/running;"
    timeout = 2 if how == "timed out" else None
    rig.set_up(ENTER + script + "while :; do sleep 0.05; done", timeout_seconds=timeout)
    wrapper, copilot = rig.wrapper(), rig.copilot()
    rig.wait_for("running")
    if how == "told to stop":
        wrapper.terminate()
        copilot.terminate()
    if how == "killed":
        for group in (wrapper.pid, int(rig.text("pid"))):
            os.killpg(group, signal.SIGKILL)
    copilot.wait()
    assert contents(rig) == {"n": b"1\n" if how == "killed" else b"2\n"}


def test_the_task_ends_before_its_checkpoint_is_saved_when_a_companion_fails(rig):
    script = "trap 'sleep 0.3; echo 2 > n; exit' TERM; touch $here/running; while :; do sleep 0.05; done"
    rig.set_up(ENTER + script, containers=["task", "other"])
    rig.wrapper()
    rig.wrapper("other", "sh", "-c", "until [ -e running ]; do sleep 0.05; done; exit 1")
    rig.copilot().wait()
    assert contents(rig) == {"n": b"2\n"}


def test_the_sample_is_restored_and_a_task_that_empties_its_folder_removes_it(rig):
    store(rig, SAMPLE.read_bytes())
    rig.run(ENTER + "cat step; rm step; exit 1")
    assert (rig.stored_log("stdout"), stored(rig).exists()) == ("41\n", False)


def test_a_task_that_never_started_leaves_the_checkpoint_as_it_was(rig):
    store(rig, SAMPLE.read_bytes())
    rig.set_up("true", start_seconds=1)
    assert (rig.copilot().wait(), contents(rig)) == (1, {"step": b"41\n"})


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (SAMPLE.read_bytes()[:1600], "is damaged"),
        (SAMPLE.read_bytes().replace(b"version=1", b"version=2"), "too new"),
    ],
    ids=["cut", "newer"],
)
def test_a_checkpoint_that_cannot_be_used_fails_its_item_alone_and_is_kept(rig, data, complaint):
    store(rig, data)
    rig.run("true", "ab")
    assert (rig.record().cause, rig.record(1)) == ("its checkpoint cannot be read", Commit({}))
    assert complaint in rig.record().message
    assert stored(rig).read_bytes() == data


def test_a_pod_that_knows_its_map_signs_its_record_and_uses_no_other_maps_checkpoint(rig):
    for attempt, uid in enumerate(["other", "map"]):
        rig.set_up(ENTER + "echo $ARRAYNODE_ATTEMPT >> n; exit 1", attempts=[(0, attempt)], uid=uid)
        wrapper, copilot = rig.wrapper(), rig.copilot()
        assert (wrapper.wait(), copilot.wait()) == (1, 0)
    assert contents(rig) == {"n": b"1\n"}
    with pytest.raises(ValueError, match="another map"):
        read_record(rig.prefix, 0, 1, "other")
