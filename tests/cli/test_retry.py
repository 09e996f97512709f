"""`retry` and `scale`."""

import json

import pytest

from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.hosting.places.folder import RunFolder
from tests.cli.shell import WAIT, sh, snapshot
from tests.waiting import until

ODD_FAIL = "[ $(( {{item}} % 2 )) = 0 ] || [ -e mended ] || exit 3"


def attempts(cli):
    return [result["attempts"] for result in cli.results()]


def test_of_1000_items_exactly_the_7_that_failed_run_again_in_a_new_generation(cli):
    bad = [5, 155, 305, 455, 605, 755, 905]
    script = sh("echo {{item}} >> ran; [ $(( {{item}} % 150 )) != 5 ] || [ -e mended ] && echo {{item}}")
    cli("run --dir run --range 1000 --batch 50", *script, code=1)
    assert "arraynode retry run" in cli("run --dir run --range 1000 --batch 50", *script, code=1).stderr
    (cli.cwd / "ran").rename(cli.cwd / "mended")

    assert cli("retry run").stdout.split() == list(map(str, range(1000)))
    assert sorted(map(int, (cli.cwd / "ran").read_text().split())) == bad
    folder = RunFolder.open(cli.cwd / "run")
    with folder.open_sink() as sink:
        uid = folder.spec.uid
        assert [sink.phase_of(uid, 0), sink.phase_of(uid, 1)] == [MapPhase.FAILED, MapPhase.SUCCEEDED]
        assert [sink.subtask_of(uid, index, 1)[1:3] for index in range(1000)] == [
            (SubtaskPhase.SUCCEEDED, int(index in bad)) for index in range(1000)
        ]
    assert "nothing is run" in cli("retry run").stderr


def test_only_limits_a_retry_and_a_refusal_changes_nothing(cli):
    cli("run --dir run --range 6", *sh(ODD_FAIL), code=1)
    before = snapshot(cli.cwd / "run")
    for flags, words in {
        "--only 1-2 --retries 4": "item 2 succeeded",
        "--only 1-99999999999": "no item 99999999999",
        "--only 3-1": "such as 3,7-9",
        "--memory 1Gi": "is for pods",
    }.items():
        assert words in cli.refused(f"retry run {flags}")
    assert snapshot(cli.cwd / "run") == before
    (cli.cwd / "mended").touch()
    cli("retry run --only 1,5-5", code=1)
    assert attempts(cli) == [1, 2, 1, 1, 1, 2]


def test_a_retry_follows_an_abort_with_a_new_timeout_but_not_a_map_that_goes_on(cli):
    runner = cli.start("run --dir run --range 2 -j 1", *sh(WAIT))
    cli.started(0)
    assert "has to wait until its map has ended" in cli.refused("retry run")
    runner.kill()
    runner.wait()
    assert "arraynode resume run" in cli.refused("retry run")
    cli("abort run")
    assert "timed out" in cli("retry run --timeout 0.1s", code=1).stderr
    cli.go()
    cli("retry run --timeout off")


@pytest.mark.parametrize("again", ["resume", "retry"])
def test_a_retry_that_was_killed_goes_on_and_leaves_no_stale_results(cli, again):
    script = sh(f"[ {{{{item}}}} = 0 ] && exit; [ -e mended ] || exit 3; {WAIT}")
    cli("run --dir run --range 2 --min-success-ratio 0.5", *script)
    gathered = cli.cwd / "run/data/results.jsonl"
    assert gathered.exists()
    (cli.cwd / "mended").touch()
    runner = cli.start("retry run")
    cli.started(1)
    runner.kill()
    runner.wait()
    assert not gathered.exists()
    cli.go()
    cli(f"{again} run")
    assert [json.loads(line)["phase"] for line in gathered.read_text().splitlines()] == ["succeeded"] * 2


def test_scale_raises_and_lowers_how_many_run_and_stops_none(cli):
    # Whichever starts after `go` fails if another such one is running.
    alone = "mkdir alone && sleep 0.05 && rmdir alone"
    runner = cli.start("run --dir run --range 9 -j 1", *sh(f"if [ -e go ]; then {alone}; else {WAIT}; fi"))
    cli.started(0)
    cli("scale run 3")
    cli.started(2)
    cli("scale run 1")
    until(lambda: cli.status()["counts"]["running"] == 3)
    cli.go()
    assert runner.wait() == 0
    assert (attempts(cli), cli.status()["parallelism"]) == ([1] * 9, 1)


def test_a_failure_inside_a_batch_leaves_no_slot_idle(cli):
    # Item 1 holds one slot after item 0 has failed. The other slot must get through to item 5.
    script = (
        "case {{item}} in 0) [ -e go ];; 1|5) "
        + WAIT
        + ";; 2) until [ -e started-1 ]; do sleep 0.02; done;; esac"
    )
    runner = cli.start("run --dir run --range 6 -j 2 --batch 2 --retries 1 --fail-fast", *sh(script))
    cli.started(5)
    cli.go()
    assert runner.wait() == 0


def test_a_stopped_map_resumes_at_its_new_scale_with_a_batch_in_every_slot(cli):
    runner = cli.start("run --dir run --range 6 -j 1 --batch 2", *sh(WAIT))
    cli.started(0)
    runner.kill()
    runner.wait()
    assert "10,000,000" in cli.refused("scale run 99999999")
    cli("scale run 3")
    runner = cli.start("resume run")
    cli.started(2)
    cli.started(4)
    cli.go()
    assert runner.wait() == 0
