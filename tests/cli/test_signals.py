import signal
import time

import pytest

from arraynode.cli.signals import interruptions_deferred
from tests.waiting import until


@pytest.fixture(autouse=True)
def handlers_restored():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def test_a_signal_after_the_last_check_is_late_but_not_lost():
    steps = []

    def end_the_tasks():
        with interruptions_deferred() as check:
            check(0)
            signal.raise_signal(signal.SIGTERM)
            steps.append("ended")

    with pytest.raises(KeyboardInterrupt):
        end_the_tasks()
    assert steps == ["ended"]


def test_a_paused_runner_does_not_time_out_a_task_that_waits_for_it(cli):
    script = "touch up; until [ -e paused ]; do sleep 0.02; done; head -c 3000000 /dev/zero >&2"
    runner = cli.start("run --dir run --range 1 --timeout 3s", "sh", "-c", script)
    until((cli.cwd / "up").exists)
    runner.send_signal(signal.SIGSTOP)
    (cli.cwd / "paused").touch()
    time.sleep(4)
    runner.send_signal(signal.SIGCONT)
    assert runner.wait() == 0
