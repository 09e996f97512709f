import os
import time
from pathlib import Path

import psutil
import pytest

from copilot.formats.checksums import checksum_of
from copilot.formats.records import Commit, ErrorRecord, write_record
from tests.waiting import until

pytestmark = pytest.mark.cluster


def test_a_batch_goes_on_past_failures_and_each_item_has_its_own_record_and_logs(rig):
    script = (
        "case {{item}} in fail) echo why >&2; exit 3;; lazy) exit;; esac; echo said {{item}} >/dev/stdout;"
        'test -z "$(ls $ARRAYNODE_OUTPUTS)" && echo $ARRAYNODE_INDEX $FLYTE_K8S_ARRAY_INDEX'
        " $ARRAYNODE_ATTEMPT $(cat $ARRAYNODE_INPUTS/item) > {{outputs.seen}}"
    )
    items, attempts = ["a", "fail", "unused", "lazy", "b"], [(0, 0), (1, 0), (3, 0), (4, 2)]
    assert rig.run(script, items, outputs={"seen": "str"}, attempts=attempts) == (3, 0)
    assert rig.record(0) == Commit({"seen": "0 0 0 a"})
    assert rig.record(1) == ErrorRecord("user", "exit code 3", "why")
    assert rig.record(0).span.started_at < rig.record(1).span.started_at < rig.record(4, 2).span.started_at
    assert rig.record(2) is None
    assert rig.record(3).cause == "output 'seen' is missing"
    assert rig.record(4, 2) == Commit({"seen": "4 4 2 b"})
    assert (rig.stored_log("stdout"), rig.stored_log("stderr")) == ("said a\n", None)
    assert rig.text("task.log") == "said a\nwhy\nsaid b\n"
    assert sorted(os.listdir(rig.plan.folder)) == ["born", "busybox", "wrapper.sh", "wrappers"]


def test_in_a_batch_only_a_short_text_on_stdout_travels_in_the_commit(rig):
    script = r"case {{item}} in short) echo hi;; long) seq 2000;; bytes) printf '\377';; esac"
    assert rig.run(script, ["short", "silent", "long", "bytes"]) == (0, 0)
    assert [rig.record(index).stdout for index in range(4)] == ["hi\n", "", None, None]
    long = "".join(f"{number}\n" for number in range(1, 2001))
    assert [rig.stored_log("stdout", index) for index in range(4)] == ["hi\n", None, long, "\ufffd"]
    committed = [rig.record(index).files.get("stdout.log") for index in range(4)]
    assert committed == [None, None, checksum_of([long.encode()]), checksum_of([b"\xff"])]


def test_text_stays_text(rig):
    items = ["it's", '$(touch x) `id` "$HOME" \\', "two\nlines\n", "", "*", "-n", "āĂăĄąĆćĈ\x01 漢"]
    assert rig.run(["printf", "[%s]", "{{item}}"], items) == (0, 0)
    assert [rig.stored_log("stdout", index) for index in range(len(items))] == [f"[{x}]" for x in items]


def test_the_images_own_program_runs_in_the_containers_environment(rig):
    program = rig.folder / "my bin/sort"
    program.parent.mkdir()
    program.write_text('#!/bin/sh\necho "own $WORD $(pwd)"; ls /proc/self/fd\n')
    program.chmod(0o755)
    rig.set_up(["sort"])
    rig.wrapper(PATH=f"/nowhere:{program.parent}:{os.defpath}", WORD="kept")
    assert rig.copilot().wait() == 0
    # The fourth descriptor is the listing's own.
    assert rig.stored_log("stdout").split() == ["own", "kept", str(rig.folder), "0", "1", "2", "3"]


def test_an_attempt_that_has_a_record_is_not_run_again(rig):
    write_record(rig.prefix, 0, 0, Commit({}))
    write_record(rig.prefix, 1, 0, failure := ErrorRecord("user", "exit code 1", ""))
    assert rig.run("echo {{index}}", "abcd") == (0, 0)
    assert (rig.text("task.log"), rig.record(1)) == ("2\n3\n", failure)


def test_an_item_that_cannot_run_fails_alone(rig):
    (there := rig.folder / "there.txt").write_text("hello")
    assert rig.run(["cat", "{{item}}"], [str(rig.folder / "absent"), str(there)], type="file") == (0, 0)
    assert (rig.record(0).verdict, rig.record(0).cause) == ("permanent", "an input file is missing")
    assert (rig.record(1), rig.stored_log("stdout", 1)) == (Commit({}), "hello")


def test_a_value_that_fits_no_argument_fails_alone(rig):
    assert rig.run(["echo", "{{item}}"], ["x" * 200_000, "a\0b", "fine"]) == (0, 0)
    assert rig.record(0).cause == "the command line is too long"
    assert rig.record(1).cause == "a value cannot be put in the command"
    assert rig.record(2) == Commit({})


def test_a_missing_program_is_shared_by_all_items(rig):
    assert rig.run(["no-such-program"], "ab") == (127, 2)
    assert (rig.text("message"), rig.record()) == ("command not found: no-such-program", None)


def test_an_item_that_names_a_missing_program_fails_alone(rig):
    assert rig.run(["{{item}}"], ["no-such-program", "true"]) == (127, 0)
    assert (rig.record(0).cause, rig.record(1)) == ("command not found", Commit({}))


def test_a_missing_table_is_shared_by_all_items(rig):
    assert rig.run("true", prefix=str(rig.folder / "empty")) == (0, 2)
    assert rig.text("message").splitlines()[0] == "the item table cannot be read"


def test_a_failed_upload_commits_nothing(rig):
    script = "mkdir -p data/0/0; touch data/0/0/outputs {{outputs.f}}"
    assert rig.run(script, outputs={"f": "file"}) == (0, 3)
    assert (rig.text("message").splitlines()[0], rig.record()) == ("upload failed", None)


@pytest.mark.parametrize("counter", ["cgroup/memory.events", "cgroup/memory/memory.oom_control"])
def test_a_kill_for_memory_fails_only_the_item_that_met_it(rig, counter):
    (rig.folder / counter).write_text("oom_kill_disable 0\noom_kill 4\n")
    assert rig.run(f"test {{{{index}}}} != 1 || echo oom_kill 5 > {counter}", "abc") == (0, 0)
    assert [rig.record(index) for index in range(3)] == [
        Commit({}),
        ErrorRecord("user", "out of memory", ""),
        Commit({}),
    ]


def test_what_a_task_leaves_running_holds_nothing_up(rig):
    script = "sleep 600 & echo $! > child; setsid sh -c 'echo $$ > daemon; exec sleep 600' &"
    try:
        assert rig.run(script + " until test -s daemon; do :; done; echo over") == (0, 0)
    finally:
        psutil.Process(int(rig.text("daemon"))).kill()
    assert (rig.record(), rig.stored_log("stdout")) == (Commit({}), "over\n")
    stat = Path(f"/proc/{rig.text('child').strip()}/stat")
    until(lambda: not stat.exists() or ") Z" in stat.read_text())


@pytest.mark.parametrize("daemon", ["true", "setsid sleep 10"])
def test_stdout_is_whole_though_the_runtime_is_slow_to_take_the_containers_log(rig, daemon):
    os.mkfifo(rig.folder / "task.log")
    with open(os.open(rig.folder / "task.log", os.O_RDONLY | os.O_NONBLOCK), "rb") as log:
        # More than one pipe holds and less than two, so the task ends while its output is still on the way.
        rig.set_up(f"{daemon} & seq 1 20000; touch printed")
        processes = [rig.wrapper(), rig.copilot()]
        rig.wait_for("printed")
        time.sleep(2.5)
        os.set_blocking(log.fileno(), True)
        log.read()
    assert [process.wait() for process in processes] == [0, 0]
    assert len(rig.stored_log("stdout").split()) == 20000


def test_no_commit_comes_before_every_container_has_succeeded(rig):
    rig.set_up("touch ran", outputs={"n": "int"}, containers=["task", "other"])
    script = "until test -e go; do sleep 0.05; done; echo 7 > $ARRAYNODE_OUTPUTS/n"
    processes = [rig.wrapper(), rig.wrapper("other", "sh", "-c", script), rig.copilot()]
    rig.wait_for("ran")
    assert rig.record() is None
    (rig.folder / "go").touch()
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert rig.record() == Commit({"n": 7})


def test_another_containers_failure_fails_the_item_and_stops_the_task(rig):
    rig.set_up("touch ran; sleep 600", containers=["task", "other"])
    script = "until test -e ran; do sleep 0.05; done; echo no >&2; exit 4"
    processes = [rig.wrapper(), rig.wrapper("other", "sh", "-c", script), rig.copilot()]
    assert [process.wait() for process in processes] == [143, 4, 0]
    assert rig.record() == ErrorRecord("user", "container 'other': exit code 4", "no")


def test_an_item_starts_only_once_the_one_before_it_has_its_record(rig):
    script = (
        "test {{index}} = 0 || test -e data/$(({{index}} - 1))/0/outputs.json || exit 9;"
        "cd {{outputs.files}}; touch $(seq 100)"
    )
    assert rig.run(script, "abc", outputs={"files": "dir"}) == (0, 0)


def test_variables_whose_names_no_shell_takes_reach_the_task_as_text(rig):
    variables = {"log.level": 'it\'s $(id) `id` "*" \\\n', "-my-key": "a=b", "1st": ""}
    rig.set_up(["printenv", "--", *variables], "ab")
    rig.wrapper(**variables)
    assert rig.copilot().wait() == 0
    assert rig.stored_log("stdout", 1) == "".join(f"{text}\n" for text in variables.values())
