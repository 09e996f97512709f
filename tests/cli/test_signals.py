import signal

import pytest

from arraynode.cli.signals import interruptions_deferred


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
