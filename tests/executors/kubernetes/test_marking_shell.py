"""The command of a pod with no copilot, as a local process on each shell that an image may have."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from arraynode.executors.kubernetes import log_marks
from arraynode.executors.kubernetes.template import read_template, set_command
from tests.waiting import until


@pytest.fixture(params=["dash", "bash"])
def start(request, tmp_path):
    if not (shell := shutil.which(request.param)):
        pytest.skip(f"there is no {request.param}")
    started = []

    def start(*command, patience="6000", **variables):
        set_command((pod := read_template(None)).task, command)
        log_marks.add_marks(pod, "p", None, is_retry=False)
        _, flag, script, *arguments = (word.replace("$$", "$") for word in pod.task["command"])
        process = subprocess.Popen(
            [shell, flag, script.replace("6000", patience), *arguments],
            cwd=tmp_path,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        end(process)
        process.stdout.close()


def end(process):
    """A container's processes end with its first."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def finish(process):
    code = process.wait(20)
    end(process)
    return code, process.stdout.read().decode()


def result(process):
    code, log = finish(process)
    assert code == 0, log
    return b"".join(log_marks.between_marks([log.encode()], "p", must_be_whole=True)).decode()


def test_a_program_gets_its_arguments_as_they_are_and_is_not_taken_for_a_builtin(start):
    assert result(start("echo", r"a\n $HOME *", "it's")) == "a\\n $HOME * it's\n"


def test_variables_whose_names_no_shell_takes_reach_the_program_as_text(start):
    variables = {"log.level": 'it\'s $(id) `id` "*" \\\né\n', "-my-key": "a=b", "1st": "", "LC_ALL": "POSIX"}
    printed = result(start("printenv", "--", *variables, **variables))
    assert printed == "".join(f"{text}\n" for text in variables.values())


def test_a_missing_program_is_named(start):
    code, log = finish(start("absent"))
    assert (code, log) == (127, f"{log_marks.NOT_FOUND} absent\n")


def test_a_filter_that_outlives_the_task_finishes_the_log(start):
    script = "seq 4 > >(while read -r n; do sleep 1; echo $n; done)"
    assert result(start("bash", "-c", script)) == "1\n2\n3\n4\n"


def test_a_filter_that_waits_for_the_log_to_be_taken_is_not_idle(start):
    process = start("sh", "-c", "seq 100000 &")
    time.sleep(4)
    assert process.stdout.read().endswith(b"\n100000\narraynode: the log of p ends\n")


@pytest.mark.parametrize("redirection", ["", "> /dev/null 2>&1"])
def test_an_idle_server_is_no_failure_and_is_not_waited_for(start, tmp_path, redirection):
    assert result(start("sh", "-c", f"(sleep 60; touch ended) {redirection} & echo done")) == "done\n"
    assert not (tmp_path / "ended").exists()


def test_a_process_that_still_prints_when_patience_ends_fails_the_task(start):
    code, log = finish(start("sh", "-c", "while sleep 0.1; do echo more; done &", patience="100"))
    assert (code, log_marks.CUT_SHORT in log, "p ends" in log) == (1, True, False)


def test_a_stop_ends_the_wait_with_no_last_mark(start, tmp_path):
    process = start("sh", "-c", "while sleep 0.3; do echo more; touch left; done &")
    until((tmp_path / "left").exists)
    process.terminate()
    code, log = finish(process)
    assert (code, "p ends" in log) == (143, False)
