"""Hosts that are given the same map, and have nothing in common but its prefix."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from arraynode import (
    ArraySpec,
    Conflict,
    Host,
    LocalExecutor,
    MapPhase,
    MemoryStore,
    Run,
    SavedMap,
    Status,
    SubtaskPhase,
)
from arraynode.hosting.loop import ownership
from arraynode.testing import SimulatedPods
from copilot.storage import fence
from tests.hosting.test_host import DOUBLE, running, spec_of, values
from tests.waiting import is_gone, until

SAMPLE = Path(__file__).parents[1] / "samples/running-prefix/v1"
COUNTED = "echo {{n}} >> ran; "
HELD = COUNTED + "[ {{n}} = 1 ] || { echo $$ > pid{{n}}; until [ -e open ]; do sleep 0.01; done; }; " + DOUBLE
FIRST_HOST = f"""
from arraynode import Host, LocalExecutor
from tests.hosting.test_host import spec_of

with LocalExecutor(processes=4) as executor, Host(executor, lease_seconds=2) as host:
    print(host.submit(spec_of(script={HELD!r})).wait().phase.name)
"""


@pytest.fixture
def new_host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    opened = []

    def new_host(store=None, **options):
        opened.append(executor := LocalExecutor(processes=4))
        opened.append(host := Host(executor, store, **options))
        return host

    yield new_host
    for each in reversed(opened):
        each.close()


@pytest.fixture
def first_process(new_host, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    with subprocess.Popen([sys.executable, "-c", FIRST_HOST], stdout=subprocess.PIPE, text=True) as process:
        until(lambda: len(ran()) == 3 and succeeded_under_prefix() == 1)
        yield process
        process.kill()


def ran():
    return sorted(map(int, Path("ran").read_text().split())) if Path("ran").exists() else []


def succeeded_under_prefix():
    return Run.open("m").status.counts()[SubtaskPhase.SUCCEEDED]


def held_tasks():
    return [int(until(Path(f"pid{n}").read_text)) for n in (2, 3)]


def files():
    """SQLite tidies the journal's files whenever their last reader closes them."""
    paths = (Path(folder, name) for folder, _, names in os.walk("m") for name in names)
    return {path: path.read_bytes() for path in paths if not path.name.startswith("journal.sqlite")}


def pause_between_writes(process):
    """A write that is under way when its host is paused may still land."""
    time.sleep(1)
    process.send_signal(signal.SIGSTOP)


def test_a_host_with_no_store_adopts_a_map_that_has_ended(new_host):
    spec = spec_of(script=COUNTED + DOUBLE)
    for _ in range(2):
        with new_host() as host:
            run = host.submit(spec)
            assert run.wait().phase is MapPhase.SUCCEEDED
    assert (values(run), ran()) == ([2, 4, 6], [1, 2, 3])
    assert not Path("m/.host").exists()


def test_other_items_are_refused_and_only_a_refresh_takes_them(new_host):
    with new_host() as host:
        host.submit(spec_of(script=COUNTED + DOUBLE)).wait()
    other = spec_of(script=COUNTED + DOUBLE, numbers=(4, 3, 2))
    with new_host() as host:
        assert "refresh=True" in host.submit(other).wait().reason
    assert values(Run.open("m")) == [2, 4, 6]
    run = new_host().submit(other, refresh=True)
    assert run.wait().phase is MapPhase.SUCCEEDED
    assert (values(run), ran()) == ([8, 6, 4], [1, 2, 3, 4])


def test_a_refresh_from_another_host_runs_only_what_failed(new_host):
    spec = spec_of(script=COUNTED + "[ {{n}} != 2 -o -e mended ] || exit 3; " + DOUBLE, keep_going=True)
    assert new_host().submit(spec).wait().phase is MapPhase.FAILED
    Path("mended").touch()
    assert new_host().submit(spec).wait().phase is MapPhase.FAILED
    assert new_host().submit(spec, refresh=True).wait().phase is MapPhase.SUCCEEDED
    assert ran() == [1, 2, 2, 3]


@pytest.mark.parametrize("store", [None, MemoryStore])
def test_a_second_host_follows_the_first_and_runs_nothing(new_host, store):
    store = store and store()
    first = new_host(store).submit(spec_of(script=HELD))
    until(lambda: len(ran()) == 3)
    second = new_host(store).submit(spec_of(script=HELD))
    until(lambda: running(second) == 2)
    Path("open").touch()
    assert first.wait().phase is second.wait().phase is MapPhase.SUCCEEDED
    assert (values(second), ran()) == ([2, 4, 6], [1, 2, 3])


def test_a_host_that_follows_can_scale_and_abort(new_host):
    first = new_host(lease_seconds=2).submit(spec_of(script=HELD))
    until(lambda: len(ran()) == 3)
    second = new_host(lease_seconds=2).submit(spec_of(script=HELD))
    second.scale(7)
    until(lambda: first.spec.parallelism == 7)
    second.abort("enough")
    assert first.wait().reason == second.wait().reason == "enough"
    assert all(map(is_gone, held_tasks()))


def test_a_host_that_closes_hands_the_map_over_at_once_and_writes_no_more(new_host):
    with new_host(lease_seconds=1000) as host:
        host.submit(spec_of(script=HELD))
        until(lambda: len(ran()) == 3 and succeeded_under_prefix() == 1)
        tasks = held_tasks()
    at_close = files()
    until(lambda: all(map(is_gone, tasks)))
    assert files() == at_close
    Path("open").touch()
    run = new_host(lease_seconds=1000).submit(spec_of(script=HELD))
    assert run.wait(30).phase is MapPhase.SUCCEEDED
    assert (values(run), ran()) == ([2, 4, 6], [1, 2, 2, 3, 3])


def test_a_killed_hosts_map_goes_on_with_its_results(new_host, first_process):
    first_process.kill()
    until(lambda: all(map(is_gone, held_tasks())))
    Path("open").touch()
    run = new_host().submit(spec_of(script=HELD))
    assert run.wait().phase is MapPhase.SUCCEEDED
    assert (values(run), ran()) == ([2, 4, 6], [1, 2, 2, 3, 3])


def test_the_tasks_of_a_paused_host_end_and_it_learns_the_verdict_of_the_next(new_host, first_process):
    tasks = held_tasks()
    pause_between_writes(first_process)
    until(lambda: all(map(is_gone, tasks)))
    Path("open").touch()
    run = new_host(lease_seconds=2).submit(spec_of(script=HELD))
    assert run.wait().phase is MapPhase.SUCCEEDED
    at_end = files()
    first_process.send_signal(signal.SIGCONT)
    assert first_process.stdout.read() == "SUCCEEDED\n"
    assert files() == at_end
    assert (values(run), ran()) == ([2, 4, 6], [1, 2, 2, 3, 3])


def test_a_host_that_comes_back_leaves_the_next_hosts_folders_alone(new_host, first_process):
    pause_between_writes(first_process)
    run = new_host(lease_seconds=2).submit(spec_of(script=HELD))
    until(lambda: len(ran()) == 5)
    folders = sorted(Path("m/.checkpoints").iterdir())
    first_process.send_signal(signal.SIGCONT)
    time.sleep(1)
    assert sorted(Path("m/.checkpoints").iterdir()) == folders
    Path("open").touch()
    assert run.wait().phase is MapPhase.SUCCEEDED


def test_a_refresh_runs_a_map_again_that_another_host_has_deleted(new_host):
    host, spec = new_host(), spec_of(script=COUNTED + DOUBLE)
    host.submit(spec).wait()
    Run.open("m").delete(data=True)
    assert host.submit(spec, refresh=True).wait().phase is MapPhase.SUCCEEDED
    assert (values(host.run("m")), ran()) == ([2, 4, 6], [1, 1, 2, 2, 3, 3])
    with pytest.raises(KeyError):
        host.run("other")


@pytest.mark.parametrize("store", [None, MemoryStore])
def test_a_stream_does_not_feed_the_generation_that_another_host_has_started(new_host, store):
    def old_rows():
        yield {"n": 1}
        released.wait()
        yield {"n": 100}

    def streaming(rows):
        return ArraySpec(name="m", task=spec_of().task, items=rows, output_prefix="m")

    store, released = store and store(), threading.Event()
    first = new_host(store, lease_seconds=2).submit(streaming(old_rows()))
    until(lambda: first.status.counts()[SubtaskPhase.SUCCEEDED])
    second = new_host(store, lease_seconds=2).submit(streaming({"n": n} for n in (1, 2)), refresh=True)
    released.set()
    assert first.wait().done
    assert second.wait().phase is MapPhase.SUCCEEDED
    assert values(second) == [2, 4]


def test_a_paused_host_goes_on_if_no_other_has_come(first_process):
    tasks = held_tasks()
    pause_between_writes(first_process)
    until(lambda: all(map(is_gone, tasks)))
    Path("open").touch()
    first_process.send_signal(signal.SIGCONT)
    assert first_process.stdout.read() == "SUCCEEDED\n"
    assert (values(Run.open("m")), ran().count(1)) == ([2, 4, 6], 1)


def test_live_jobs_are_adopted_and_not_started_again(new_host):
    pods = SimulatedPods(lambda index, attempt: "hang", run=lambda *_: {"y": 0})
    with Host(pods) as host:
        first = host.submit(spec_of())
        until(lambda: running(first) == 3)
    pods.restart()
    with Host(pods) as host:
        run = host.submit(spec_of())
        until(lambda: running(run) == 3)
        run.abort()
        assert run.wait().phase is MapPhase.ABORTED
    assert sorted(pods.launched) == [(0, 0), (1, 0), (2, 0)]


def test_a_map_goes_on_from_the_sample_of_a_running_prefix(new_host):
    shutil.copytree(SAMPLE, "m")
    assert succeeded_under_prefix() == 1
    Path("open").touch()
    run = new_host().submit(spec_of(script=HELD))
    assert run.wait().phase is MapPhase.SUCCEEDED
    assert (values(run), ran()) == ([2, 4, 6], [2, 3])


def test_the_sample_request_is_granted(new_host):
    run = new_host(lease_seconds=1).submit(spec_of(script=HELD))
    until(lambda: running(run) == 2)
    shutil.copy(SAMPLE.parent / "request-v1.json", "m/.host/request.json")
    assert (run.wait().reason, run.spec.parallelism) == ("enough", 7)


def test_the_commands_read_a_prefix_while_its_map_runs(cli, first_process):
    assert cli.status("m")["phase"] == "running"
    assert cli("logs m 0").stdout == "out 1\n"
    assert '"y": 2' in cli("results m").stdout
    cli("report m -o report.html")
    assert "has not ended" in cli.refused("rm m --data")


def test_a_status_whose_write_outlasts_the_term_is_not_saved(new_host, monkeypatch):
    """The write is dropped here, as the next term would not have read it."""
    real_write, successes, dropped = ownership.write_recent_status, [], []

    def write(recent, number):
        if dropped or not recent.status.counts()[SubtaskPhase.SUCCEEDED]:
            return real_write(recent, number)
        dropped.append(recent)
        return fence.current().close()

    class CountingStore(MemoryStore):
        def write(self, saved, *, replacing):
            super().write(saved, replacing=replacing)
            successes.append(saved.status.counts()[SubtaskPhase.SUCCEEDED])

    monkeypatch.setattr(ownership, "write_recent_status", write)
    assert new_host(CountingStore()).submit(spec_of()).wait().phase is MapPhase.SUCCEEDED
    assert dropped
    assert successes == sorted(successes)


def test_a_status_whose_save_is_lost_is_not_taken_back_from_the_prefix(new_host, monkeypatch):
    real_write, successes, lost = ownership.write_recent_status, [], []

    def write(recent, number):
        successes.append(recent.status.counts()[SubtaskPhase.SUCCEEDED])
        real_write(recent, number)

    class LosingStore(MemoryStore):
        def write(self, saved, *, replacing):
            if not lost and saved.status.counts()[SubtaskPhase.SUCCEEDED]:
                lost.append(saved)
                raise Conflict("a user has steered the map meanwhile")
            super().write(saved, replacing=replacing)

    monkeypatch.setattr(ownership, "write_recent_status", write)
    assert new_host(LosingStore()).submit(spec_of()).wait().phase is MapPhase.SUCCEEDED
    assert lost
    assert successes == sorted(successes)


@pytest.mark.parametrize("by_command", [True, False])
def test_a_map_that_was_aborted_before_it_took_its_prefix_can_be_removed(new_host, by_command):
    store, spec = MemoryStore(), spec_of()
    store.write(SavedMap(spec=spec, status=Status.initial(spec), abort_reason="too soon"), replacing=None)
    [run] = new_host(store).runs()
    assert run.wait().phase is MapPhase.ABORTED
    assert os.listdir("m") == [".host"]
    if by_command:
        subprocess.run([sys.executable, "-m", "arraynode", "rm", "m", "--data"], check=True)
    else:
        run.delete(data=True)
    assert not Path("m").exists()


def test_an_items_age_does_not_count_the_time_before_its_host_restarted(new_host):
    store, spec = MemoryStore(), spec_of(script=HELD)
    with new_host(store) as host:
        run = host.submit(spec)
        until(lambda: any(each.seconds >= 1 for each in run.longest_running()))
    assert run.longest_running() == []
    restarted_at, [run] = time.time(), new_host(store).runs()
    ages = until(run.longest_running)
    assert max(each.seconds for each in ages) <= time.time() - restarted_at + 0.1
