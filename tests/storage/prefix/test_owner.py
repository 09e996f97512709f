"""Whose result it is: what a node does with a prefix that has been used."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from attrs import evolve

from arraynode import ArrayNode, ArraySpec, LocalExecutor, MapPhase, OtherRun, PodOptions, Status, Task
from arraynode.executors import Observation, Traits
from arraynode.storage.inputs.staging import listed_items
from arraynode.storage.prefix.owner import claim_and_stage, give_up
from arraynode.storage.records import recent
from arraynode.storage.results.reading import LostResult
from copilot import storage
from copilot.formats.records import Commit, Origin
from copilot.formats.table import ItemTable
from tests.storage.driving import drive, files_under, stage, values
from tests.waiting import until

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(text, **inputs):
    return Task(command=["sh", "-c", text], inputs=inputs or {"n": "int"}, outputs={"v": "int"})


def times(factor, numbers=(1, 2), **fields):
    task = script("echo $(( {{n}} * FACTOR )) > {{outputs.v}}".replace("FACTOR", str(factor)))
    return ArraySpec(**{"name": "m", "task": task, "items": {"n": numbers}, "output_prefix": "p", **fields})


def is_running(status):
    return status.phase is not MapPhase.PENDING


class Idle:
    def __init__(self, **traits):
        self.traits = Traits(**traits)

    def observe(self, spec):
        return Observation(ready=False)


@pytest.mark.parametrize("has_owner", [True, False])
@pytest.mark.parametrize(
    "other",
    [times(100, uid="second"), times(2, uid="second"), times(100), times(2, (3, 4)), times(2, (1, 2, 3))],
    ids=["uid and task", "uid", "task", "items", "size"],
)
def test_another_map_is_refused_and_so_is_its_retry(other, has_owner):
    first = drive(times(2))
    if not has_owner:
        Path("p/owner.json").unlink()
    before = files_under("p")
    node, status = drive(other)
    for refused in (status, drive(other, node.retry(status).status)[1]):
        assert refused.phase is MapPhase.FAILED
        assert "p holds" in refused.reason
        for reader in (node, ArrayNode(other, executor=Idle())):
            assert [(each.inputs["n"], each.outputs) for each in reader.results(refused)] == [
                (number, None) for number in other.items["n"]
            ]
    assert (files_under("p"), values(*first)) == (before, [2, 4])


def test_a_refused_map_with_no_items_does_not_read_the_others_rows():
    drive(times(2))
    node, status = drive(times(100, items=None, size=2))
    assert status.phase is MapPhase.FAILED
    with pytest.raises(OtherRun, match="prefix p "):
        list(node.results(status))


@pytest.mark.parametrize("outputs", [{"v": "int"}, {}], ids=["files", "journal"])
def test_a_fresh_status_never_takes_the_records_of_its_maps_earlier_run(outputs):
    command = ["sh", "-c", "cat factor | tee $ARRAYNODE_OUTPUTS/v; : {{n}}"]
    spec = times(1, task=Task(command=command, inputs={"n": "int"}, outputs=outputs))
    Path("factor").write_text("1")
    drive(spec)
    Path("factor").write_text("7")
    _, admitted = drive(spec, until=lambda status: status.live)
    node, status = drive(spec, admitted)
    expected = {"v": 7} if outputs else {"stdout": "7"}
    assert [each.outputs for each in node.results(status)] == [expected] * 2


def test_a_fresh_status_that_is_aborted_leaves_the_earlier_run_alone():
    first = drive(times(2))
    node = ArrayNode(times(2), executor=Idle())
    threads = set(threading.enumerate())
    assert node.abort(Status.initial(node.spec)).status.phase is MapPhase.ABORTED
    for thread in set(threading.enumerate()) - threads:
        thread.join()
    assert values(*first) == [2, 4]


def test_a_new_node_for_every_round_finishes_the_items():
    _, status = drive(times(2), until=is_running)
    _, status = drive(
        times(2), status, new_nodes=True, until=lambda status: status.phase is MapPhase.GATHERING
    )
    assert values(*drive(times(2), status)) == [2, 4]


@pytest.mark.parametrize("other", [times(100, uid="second"), times(100), times(2, (3, 4))])
@pytest.mark.parametrize("until", [is_running, lambda status: status.phase is MapPhase.GATHERING])
def test_a_prefix_that_was_taken_over_fails_the_map(other, until):
    _, status = drive(times(2), until=until)
    shutil.rmtree("p")
    drive(other)
    gathered = Path("p/results.jsonl").read_bytes()
    _, status = drive(times(2), status)
    assert status.phase is MapPhase.FAILED
    assert "p now holds another run's" in status.reason
    assert Path("p/results.jsonl").read_bytes() == gathered


def test_a_map_of_no_items_does_not_gather_into_a_prefix_that_was_taken_over():
    _, status = drive(times(2, ()), until=is_running)
    shutil.rmtree("p")
    drive(times(2, uid="second"))
    assert drive(times(2, ()), status)[1].phase is MapPhase.FAILED
    assert len(Path("p/results.jsonl").read_text().splitlines()) == 2


def test_a_running_map_fails_as_soon_as_a_new_node_finds_its_prefix_taken():
    _, status = drive(times(2), until=is_running)
    shutil.rmtree("p")
    drive(times(2, uid="second"))
    _, status = drive(times(2), status, executor=Idle(), until=lambda status: status.phase.final)
    assert "p now holds another run's" in status.reason


@pytest.mark.parametrize("other", [times(2, uid="second"), times(100), times(2, (3, 4))])
def test_a_finished_map_does_not_serve_what_took_its_place(other):
    node, status = drive(times(2))
    shutil.rmtree("p")
    drive(other)
    for reader in (node, ArrayNode(times(2), executor=Idle())):
        with pytest.raises(OtherRun):
            list(reader.results(status))


def test_of_maps_that_come_at_once_one_gets_a_folder():
    claim_at_once("p")


def test_of_maps_that_come_at_once_one_gets_a_buckets_prefix(cluster):
    claim_at_once(cluster.prefix)


def claim_at_once(prefix):
    def claim(spec):
        try:
            return claim_and_stage(spec, listed_items(spec.items, spec.task), Status.initial(spec)).row(0)
        except OtherRun:
            return None

    with ThreadPoolExecutor(8) as pool:
        (row,) = filter(None, pool.map(claim, [times(2, (n,), output_prefix=prefix) for n in range(8)]))
    assert ItemTable(prefix).row(0) == row


@pytest.mark.parametrize("found", ["nothing", "other files", "the table", "the table, for no items"])
def test_a_prefix_that_holds_no_result_is_taken(found):
    spec = times(2)
    Path("p").mkdir()
    if found == "other files":
        Path("p/2024/1").mkdir(parents=True)
    elif found != "nothing":
        stage(spec)
    assert values(*drive(evolve(spec, items=None) if "no items" in found else spec)) == [2, 4]
    assert json.loads(Path("p/owner.json").read_text())["uid"] == "m"
    assert Path("p/2024/1").exists() == (found == "other files")


def test_a_folder_of_the_users_that_is_named_as_an_attempt_is_refused_and_kept():
    storage.write_bytes("p/1/0/notes", b"mine")
    assert drive(times(2))[1].phase is MapPhase.FAILED
    assert Path("p/1/0/notes").exists()


@pytest.mark.parametrize("has_items", [True, False])
def test_the_users_files_in_an_items_folder_outlast_a_map_and_its_second_run(has_items):
    stage(spec := times(2))
    for name in ("p/1/notes", "p/0/7"):
        storage.write_bytes(name, b"mine")
    for _ in range(2):
        assert values(*drive(spec if has_items else evolve(spec, items=None))) == [2, 4]
    assert Path("p/1/notes").read_text() == Path("p/0/7").read_text() == "mine"


def test_an_unknown_kind_of_url_is_not_called_damage():
    assert "damaged" not in drive(times(2, output_prefix="zz://a/b"))[1].reason


def test_a_spec_with_no_items_adopts_a_table_but_not_the_records_beside_it():
    drive(times(2))
    Path("p/owner.json").unlink()
    spec = times(100, items=None, size=2)
    assert values(*drive(spec, drive(spec, until=lambda status: status.live)[1])) == [100, 200]


def test_the_owner_is_as_the_sample_and_one_with_no_digest_stays_valid():
    drive(times(2, uid="sample"))
    assert Path("p/owner.json").read_bytes() == (SAMPLES / "owner/with-digest.json").read_bytes()
    old = SAMPLES / "run-folder/v1/data/owner.json"
    shutil.copy(old, "p/owner.json")
    assert values(*drive(times(3, uid=json.loads(old.read_text())["uid"]))) == [3, 6]


def test_giving_up_removes_only_ones_own_prefix():
    drive(times(2))
    give_up("p", "another")
    assert Path("p/results.jsonl").exists()
    give_up("p", "m")
    assert not list(Path("p").iterdir())


def test_a_task_that_the_host_changes_in_mid_map_goes_on():
    node, status = drive(times(2), until=is_running, executor=(executor := LocalExecutor()))
    with executor:
        node.spec = times(3)
        _, status = drive(node.spec, status, node=node)
    assert (status.phase, len(values(node, status))) == (MapPhase.SUCCEEDED, 2)


@pytest.mark.parametrize("was_stored_by_the_first_release", [False, True])
def test_a_changed_task_outlasts_a_restart_and_a_move_of_the_prefix(was_stored_by_the_first_release):
    _, status = drive(times(2), until=lambda status: status.live)
    if was_stored_by_the_first_release:
        Path("p/owner.json").unlink()
        _, status = drive(times(2), evolve(status, claim=""), executor=Idle(), until=lambda now: now.claim)
    _, status = drive(times(3), Status.from_dict(status.to_dict()))
    Path("p").rename("moved")
    reader = ArrayNode(times(3, output_prefix="moved"), executor=Idle())
    assert (status.phase, values(reader, status)) == (MapPhase.SUCCEEDED, [3, 6])


def test_a_task_may_change_before_the_claim_is_saved():
    node = ArrayNode(times(2), executor=Idle())
    initial = Status.initial(node.spec)
    until(lambda: is_running(node.reconcile(initial).status))
    node.spec = times(3)
    assert (
        drive(node.spec, initial, node=node, executor=Idle(), until=is_running)[1].phase is MapPhase.RUNNING
    )


def test_a_retried_map_neither_serves_nor_clears_a_namesake_that_took_its_place():
    spec = times(1, task=script("[ {{n}} = 1 ] && echo 1 > {{outputs.v}}"), keep_going=True)
    node, status = drive(spec)
    node, status = drive(spec, node.retry(status).status)
    shutil.rmtree("p")
    drive(times(100))
    before = files_under("p")
    with pytest.raises(OtherRun):
        list(node.results(status))
    assert "p holds" in drive(spec, node.retry(status).status)[1].reason
    assert files_under("p") == before


def test_a_refused_map_does_not_take_the_prefix_of_a_namesake_that_has_no_record_yet():
    _, first = drive(times(2), executor=Idle(), until=is_running)
    node, refused = drive(times(100))
    assert drive(times(100), node.retry(refused).status)[1].phase is MapPhase.FAILED
    assert values(*drive(times(2), first)) == [2, 4]


def test_a_map_that_never_ran_can_be_retried_with_another_task():
    node, status = drive(times(2), executor=Idle(), until=is_running)
    _, status = drive(times(2), node.abort(status).status)
    assert values(*drive(times(3), node.retry(status).status)) == [3, 6]


def test_a_retry_removes_the_results_that_were_gathered():
    spec = times(1, task=script("[ {{n}} = 1 ] && echo 1 > {{outputs.v}}"), min_successes=1)
    node, status = drive(spec)
    assert Path("p/results.jsonl").exists()
    drive(spec, node.retry(status).status, until=is_running)
    assert not Path("p/results.jsonl").exists()


COUNT = 'echo >> "$ARRAYNODE_CHECKPOINT/n"; wc -l < "$ARRAYNODE_CHECKPOINT/n" > {{outputs.v}}; test -e go'


@pytest.mark.parametrize(
    ("command", "env", "tries"), [(COUNT, {}, 2), (COUNT + " ", {}, 1), (COUNT, {"A": "b"}, 1)]
)
def test_a_retry_keeps_checkpoints_only_for_the_same_task(command, env, tries):
    spec = times(1, task=script(COUNT), keep_going=True)
    node, status = drive(spec)
    Path("go").touch()
    spec = evolve(spec, task=script(command))
    for only in ([0], [1]):
        node, status = drive(spec, node.retry(status, only).status, env=env)
    assert values(node, status) == [tries] * 2


def test_a_retry_in_another_image_discards_the_stored_checkpoints(tmp_path):
    prefix = f"memory://{tmp_path.name}"
    spec = times(1, task=script("false"), output_prefix=prefix, pod=PodOptions(image="one"))
    _, failed = drive(evolve(spec, output_prefix="elsewhere"))
    drive(spec, executor=Idle(), until=is_running)
    storage.write_bytes(url := f"{prefix}/0/checkpoint.tar", b"")
    retry = ArrayNode(spec, executor=Idle()).retry(failed).status
    for image, is_kept in (("one", True), ("two", False)):
        drive(evolve(spec, pod=PodOptions(image=image)), retry, executor=Idle(), until=is_running)
        assert storage.exists(url) == is_kept


def test_staging_forgets_recent_commits_and_results_never_use_them():
    origin = Origin("m", 0, 0)
    recent.remember("p", origin, Commit({"v": 9}))
    drive(times(2), executor=Idle(), until=is_running)
    assert recent.recall("p", origin) is None
    _, status = drive(times(2))
    recent.remember("p", origin, Commit({"v": 2}))
    Path("p/0/0/outputs.json").unlink()
    with pytest.raises(LostResult, match="item 0"):
        list(ArrayNode(times(2), executor=Idle()).results(status))


def test_a_new_node_gathers_no_commit_that_its_process_read_before_it():
    _, status = drive(times(2), until=lambda status: status.phase is MapPhase.GATHERING)
    recent.remember("p", Origin("m", 0, 0), Commit({"v": 9}))
    drive(times(2), status)
    assert json.loads(Path("p/results.jsonl").read_text().splitlines()[0])["outputs"] == {"v": 2}


def test_after_a_mistyped_item_each_has_its_place_and_the_cause():
    node, status = drive(times(2, (1, "x")))
    assert "item 1, input 'n'" in status.reason
    assert [(each.inputs, each.error) for each in node.results(status)] == [
        ({"n": 1}, status.reason),
        ({"n": "x"}, status.reason),
    ]
    assert values(*drive(times(2), node.retry(status).status)) == [2, 4]


def counting(*names, **fields):
    task = script("wc -c < {{f}} > {{outputs.v}}", f="file")
    Path("there").mkdir(exist_ok=True)
    Path("there/a.txt").write_text("abc")
    return times(1, task=task, items={"f": names}, **fields)


def test_relative_files_are_found_from_the_executors_folder():
    _, status = drive(spec := counting("a.txt"), cwd="there")
    Path("there/a.txt").unlink()
    results = ArrayNode(spec, executor=Idle()).results(status)
    assert [(each.inputs, each.outputs) for each in results] == [({"f": "a.txt"}, {"v": 3})]
    Path("b.txt").touch()
    assert "no such file" in drive(counting("b.txt", output_prefix="q"), cwd="there")[1].reason


def test_inputs_are_uploaded_for_an_executor_that_needs_it(tmp_path):
    spec = counting("a.txt", output_prefix=f"memory://{tmp_path.name}")
    drive(spec, executor=Idle(needs_uploads=True, cwd="there"), until=is_running)
    url = ItemTable(spec.output_prefix).row(0)["f"]
    assert (url.startswith(spec.output_prefix), storage.read_bytes(url)) == (True, b"abc")
