import pytest
from attrs import evolve

from arraynode.core.jobs import COMMITTED, STOPPED
from arraynode.executors.local import LocalExecutor
from tests.executors.local.driving import job, make_spec, process_in, reach, run
from tests.executors.local.test_recovery import host

NOTE = 'echo {{index}} >> "$ARRAYNODE_CHECKPOINT/notes"; cp "$ARRAYNODE_CHECKPOINT/notes" seen-{{index}}; '
HANGS_ONCE = NOTE + "[ -e pid ] || { echo $$ > pid; exec sleep 600; }"


def outcomes(executor, spec, one):
    executor.launch(spec, one, inherited=False)
    return reach(executor, spec, one).outcomes


@pytest.mark.parametrize("in_bucket", [False, True])
def test_each_item_finds_what_it_left_under_a_later_executor_until_it_commits(prefix, tmp_path, in_bucket):
    spec = make_spec(
        f"memory://{tmp_path.name}" if in_bucket else prefix, NOTE + "[ $ARRAYNODE_ATTEMPT = 1 ]"
    )
    for number in (0, 1):
        with LocalExecutor(cwd=tmp_path, work_dir=tmp_path) as executor:
            ended = outcomes(executor, spec, job(0, 1, number=number))
    assert ended == {0: COMMITTED, 1: COMMITTED}
    assert [(tmp_path / f"seen-{index}").read_text() for index in (0, 1)] == ["0\n0\n", "1\n1\n"]
    assert not list(tmp_path.rglob("*checkpoints"))


def test_a_checkpoint_outlives_a_stop(executor, prefix, tmp_path):
    spec = make_spec(prefix, HANGS_ONCE)
    executor.launch(spec, job(0), inherited=False)
    process_in(tmp_path / "pid")
    executor.stop(spec, job(0))
    assert reach(executor, spec, job(0)).outcomes == {0: STOPPED}
    assert outcomes(executor, spec, job(0, number=1)) == {0: COMMITTED}
    assert (tmp_path / "seen-0").read_text() == "0\n0\n"


def test_a_checkpoint_outlives_a_kill_of_the_runner(executor, prefix, tmp_path):
    with host(tmp_path, prefix, HANGS_ONCE) as runner:
        process_in(tmp_path / "pid")
        runner.kill()
    assert run(executor, make_spec(prefix, HANGS_ONCE), inherited=True) == COMMITTED
    assert (tmp_path / "seen-0").read_text() == "0\n0\n"


def test_a_checkpoint_that_a_kill_left_after_the_commit_is_removed(executor, prefix, tmp_path):
    spec = make_spec(prefix, ["true"])
    run(executor, spec)
    executor.close()
    (prefix / ".checkpoints/0/left").mkdir(parents=True)
    with LocalExecutor(cwd=tmp_path) as second:
        run(second, spec, inherited=True)
    assert not (prefix / ".checkpoints").exists()


def test_a_task_that_put_a_file_in_its_folders_place_gets_a_folder_again(executor, prefix):
    spec = make_spec(
        prefix, 'c=$ARRAYNODE_CHECKPOINT; rmdir "$c" && touch "$c" && [ $ARRAYNODE_ATTEMPT = 1 ]'
    )
    run(executor, spec)
    assert outcomes(executor, spec, job(0, number=1)) == {0: COMMITTED}
    assert not (prefix / ".checkpoints/0").exists()


@pytest.mark.parametrize(("uid", "seen"), [("test", "0\n0\n"), ("another", "0\n")])
def test_a_checkpoint_is_for_its_own_map_only(prefix, tmp_path, uid, seen):
    for number, owner in enumerate(["test", uid]):
        with LocalExecutor(cwd=tmp_path) as executor:
            outcomes(executor, evolve(make_spec(prefix, NOTE + "false"), uid=owner), job(0, number=number))
    assert (tmp_path / "seen-0").read_text() == seen


def test_a_checkpoint_from_before_they_had_an_owner_is_used(executor, prefix, tmp_path):
    (prefix / ".checkpoints/0").mkdir(parents=True)
    (prefix / ".checkpoints/0/notes").write_text("old\n")
    assert run(executor, make_spec(prefix, NOTE), inherited=True) == COMMITTED
    assert (tmp_path / "seen-0").read_text() == "old\n0\n"


def test_with_a_bucket_a_changed_command_gets_no_checkpoint_of_the_old_one(tmp_path):
    for number, end in enumerate(["false", "true"]):
        spec = make_spec(f"memory://{tmp_path.name}", NOTE + end)
        with LocalExecutor(cwd=tmp_path, work_dir=tmp_path) as executor:
            outcomes(executor, spec, job(0, number=number))
    assert (tmp_path / "seen-0").read_text() == "0\n"
