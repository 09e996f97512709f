"""What goes wrong on a cluster, on a real Slurm."""

import shlex
import shutil
import sys

import pytest

from arraynode import ArraySpec, Host, MapPhase, PodOptions, SlurmExecutor, SubtaskPhase, Task
from arraynode.executors.slurm.commands import Commands, Refused
from tests.cluster.slurm import on_each_version
from tests.executors.slurm.outcomes import printed, words
from tests.waiting import until

TIMED_OUT = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"


@on_each_version
def test_each_item_runs_once_though_polls_see_it_run(slurm, slurm_version, start, tmp_path):
    assert slurm_version in slurm.run("squeue", "--version")
    run = start("echo {{n}} | tee -a ran; until test -e go; do sleep 0.1; done", 2, system_retries=0)
    until(lambda: run.status.done or run.status.subtask(1).phase is SubtaskPhase.RUNNING)
    (tmp_path / "go").touch()
    assert printed(run) == ["0\n", "1\n"]
    assert sorted(words(tmp_path / "ran")) == ["0", "1"]


@on_each_version
@pytest.mark.parametrize(("last_line", "ending"), [("exit 3", "3:0"), ("kill -9 $$", "0:9")])
def test_a_job_that_dies_gives_its_exit_code_or_signal(slurm, start, wrap, last_line, ending):
    wrap("sbatch", f'sed \'s/^exec .*/{last_line}/\' | "$real" "$@"')
    assert start("true", system_retries=0).wait(120).subtask(0).cause == f"its job ended as {ending}"


@on_each_version
def test_an_abort_cancels_running_and_pending_jobs(slurm, start):
    run = start("sleep 600", 3, pod=PodOptions(resources={"cpu": "4"}))
    until(lambda: sorted(slurm.queue("%T")) == ["PENDING", "RUNNING", "RUNNING"], pause_seconds=0.2)
    run.abort()
    assert (run.wait(120).phase, slurm.queue()) == (MapPhase.ABORTED, [])


def test_an_sbatch_that_submits_and_then_times_out_is_not_repeated(slurm, start, wrap, tmp_path):
    wrap("sbatch", f'"$real" "$@" >> submitted; echo "{TIMED_OUT}" >&2; exit 1')
    assert printed(start("echo {{n}} | tee -a ran", 3)) == ["0\n", "1\n", "2\n"]
    assert (sorted(words(tmp_path / "ran")), len(words(tmp_path / "submitted"))) == (["0", "1", "2"], 1)


def test_a_timed_out_sbatch_that_takes_effect_after_the_next_runs_nothing_twice(slurm, start, wrap, tmp_path):
    first = f'test -e script || {{ cat > script; echo "{TIMED_OUT}" >&2; exit 1; }}'
    wrap("sbatch", f'{first}; "$real" script > /dev/null; exec "$real" "$@"')
    run = start("echo {{n}}:$ARRAYNODE_ATTEMPT | tee -a ran; sleep 1", 2)
    assert printed(run) == ["0:0\n", "1:0\n"]
    assert (sorted(words(tmp_path / "ran")), slurm.queue()) == (["0:0", "1:0"], [])


def test_an_squeue_that_is_given_up_on_is_not_an_empty_queue(wrap, monkeypatch):
    monkeypatch.setattr("arraynode.executors.slurm.commands._ANSWER_SECONDS", 0.5)
    wrap("squeue", "echo listed; sleep 60 & exit 0")
    with pytest.raises(Refused, match="squeue: it gave no answer"):
        Commands().run("squeue")


def test_a_submit_limit_makes_the_map_wait_with_smaller_arrays(slurm, start, wrap, tmp_path):
    # Such limits need Slurm's accounting database, so the wrapper says what Slurm would.
    refuse = "echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1"
    is_over = "test -e full || grep -q -e '--array=0-[2-9]' script"
    wrap("sbatch", f'cat > script; if {is_over}; then {refuse}; fi; exec "$real" "$@" < script')
    (tmp_path / "full").touch()
    run = start("echo $ARRAYNODE_ATTEMPT", 5, system_retries=0)
    until(lambda: "QOSMaxSubmitJobPerUserLimit" in run.status.waiting)
    (tmp_path / "full").unlink()
    assert printed(run) == ["0\n"] * 5


def test_a_full_queue_makes_the_map_wait_and_abort_leaves_nothing(start_slurm, start):
    slurm = start_slurm("MaxJobCount=12")
    run = start("sleep 600", 30)
    until(lambda: "Slurm takes no more jobs" in run.status.waiting and slurm.queue())
    run.abort()
    assert (run.wait(120).phase, slurm.queue()) == (MapPhase.ABORTED, [])


def test_a_record_that_appears_late_is_waited_for(slurm, start, wrap, tmp_path):
    # The job writes to a twin of the prefix, from where the test brings its files over.
    out, twin = tmp_path / "out", tmp_path / "twin"
    wrap("sbatch", f'cp -r out twin; sed "s|--prefix={out}|--prefix={twin}|" | "$real" "$@"')
    wrap("squeue", 'echo poll >> polls; exec "$real" "$@"')
    run = start("echo late", system_retries=0)
    until(lambda: (twin / "0/0/outputs.json").exists() and not slurm.queue())
    polls = len(words(tmp_path / "polls"))
    until(lambda: len(words(tmp_path / "polls")) > polls + 3)
    (twin / "0").rename(out / "0")
    assert printed(run) == ["late\n"]


def test_a_record_that_never_appears_is_a_system_failure_with_the_jobs_log(slurm, start, wrap):
    wrap("sbatch", 'sed "s/-m copilot/-m absent/" | "$real" "$@"')
    run = start("true", executor={"record_lag_seconds": 0.5}, system_retries=0)
    assert run.wait(120).subtask(0).cause == "vanished"
    assert "No module named absent" in run.log(0)


def test_a_folder_that_the_nodes_cannot_see_is_named_at_once(slurm, start):
    # The test cluster has another folder mounted over this one.
    hidden = slurm.programs / "out"
    status = start("true", output_prefix=str(hidden)).wait(120)
    shutil.rmtree(hidden)
    assert (status.phase, status.subtask(0).attempt) == (MapPhase.FAILED, 0)
    assert status.subtask(0).cause == f"the nodes cannot see {hidden}"


def test_a_bad_partition_gives_slurms_reason_once(slurm, start, wrap, tmp_path):
    wrap("sbatch", 'echo call >> calls; exec "$real" "$@"')
    status = start("true", 30, executor={"partition": "connection"}, keep_going=True).wait(120)
    assert (status.phase, words(tmp_path / "calls")) == (MapPhase.FAILED, ["call"])
    assert "invalid partition specified: connection" in status.subtask(0).cause


def test_more_memory_than_any_node_has_gives_slurms_reason(slurm, start):
    # Slurm refuses such a job, and yet lists it as FAILED. With this interval, every poll sees that.
    run = start("true", 2, executor={"poll_seconds": 0.001}, pod=PodOptions(resources={"memory": "1Ti"}))
    first = run.wait(120).subtask(0)
    assert (first.attempt, "node configuration is not available" in first.cause) == (0, True)


def test_a_program_killed_for_memory_gets_more_though_its_script_exits_0(slurm, start):
    hungry = shlex.quote("import sys; print(len(b'x' * (int(sys.argv[1]) % 2 * 110 << 20)) >> 20)")
    script = f"{sys.executable} -c {hungry} $ARRAYNODE_INDEX; echo $SLURM_MEM_PER_NODE"
    pod = PodOptions(resources={"memory": "100Mi"}, max_memory="1Gi")
    run = start(script, 3, batch=3, pod=pod, system_retries=0)
    assert printed(run) == ["0\n100\n", "110\n200\n", "0\n100\n"]


def test_a_requeue_is_a_system_failure_that_keeps_the_checkpoint(slurm, start, tmp_path):
    script = """echo {{n}}:$ARRAYNODE_ATTEMPT >> ran; cat "$ARRAYNODE_CHECKPOINT/half" && exit
        test {{n}} = 1 || { echo kept > "$ARRAYNODE_CHECKPOINT/half"; touch begun; sleep 600; }"""
    run = start(script, 2, batch=2)
    until((tmp_path / "begun").exists)
    slurm.run("scontrol", "requeue", *slurm.queue())
    assert printed(run) == ["kept\n", ""]
    # The node might have been only out of reach, so the second item does not keep its number either.
    assert (sorted(words(tmp_path / "ran")), slurm.queue()) == (["0:0", "0:1", "1:1"], [])


def test_a_job_cancelled_while_it_is_pending_is_not_waited_for(slurm, start):
    run = start("true", 3, executor={"sbatch": ["--hold"], "record_lag_seconds": 600}, system_retries=0)
    until(lambda: "JobHeld" in run.status.waiting)
    slurm.run("scancel", slurm.queue()[1])
    assert run.wait(120).subtask(1).cause == "cancelled in Slurm"


def test_users_text_stays_text_and_inherited_variables_do_no_harm(slurm, start, tmp_path, monkeypatch):
    text = "a %j 'b' \"c\" \\ $(touch x) #d"
    (folder := tmp_path / f"{text}\n#SBATCH --hold\n#PBS -h").mkdir()
    inherited = {"SBATCH_JOB_NAME": "x", "SBATCH_ARRAY_INX": "5", "SBATCH_PARTITION": "absent"}
    inherited |= {"SQUEUE_PARTITION": "absent", "SLURM_RESTART_COUNT": "1", "SLURM_CPUS_PER_TASK": "9"}
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    slurm_options = {"cwd": folder, "partition": "main", "sbatch": [f"--comment={text}"]}
    script = 'echo "$SLURM_CPUS_PER_TASK"; printf "%s|" "$PWD" "$TOKEN"; scontrol show job "$SLURM_JOB_ID"'
    pod = PodOptions(env={"TOKEN": "hush,\nhush", "PYTHONHOME": "/absent"})
    run = start(
        script, executor=slurm_options, output_prefix=str(folder / "out"), pod=pod, timeout_seconds=90
    )
    (said,) = printed(run)
    assert said.startswith(f"\n{folder}|hush,\nhush|")
    assert f"Comment={text}" in said
    assert "TimeLimit=00:07:00" in said
    assert not list((folder / "out/.scratch").iterdir())


def test_the_time_limit_stays_within_the_partitions(start_slurm, start):
    start_slurm("PartitionName=short Nodes=ALL MaxTime=1-02:03:00")
    script = 'squeue --noheader --format=%l --job="$SLURM_JOB_ID"'
    assert printed(start(script, executor={"partition": "short"}, timeout_seconds=1e6)) == ["1-02:03:00\n"]


def test_the_maps_variables_count_for_the_cache(slurm, start, tmp_path):
    for word in ("one", "two"):
        places = {"name": word, "output_prefix": str(tmp_path / word), "cache": str(tmp_path / "cache")}
        assert printed(start("echo $WORD", pod=PodOptions(env={"WORD": word}), **places)) == [f"{word}\n"]


def test_one_squeue_an_interval_serves_all_maps(slurm, wrap, tmp_path, monkeypatch):
    monkeypatch.setattr("arraynode.executors.slurm.backend._SOONEST_POLL_SECONDS", 3600)
    wrap("squeue", 'echo call >> calls; exec "$real" "$@"')
    task = Task(command=["true"], inputs={"n": "int"})
    with SlurmExecutor(sbatch=["--hold"], poll_seconds=3600) as executor, Host(executor) as host:
        for name in "abc":
            host.submit(
                ArraySpec(name=name, task=task, items={"n": range(12)}, output_prefix=str(tmp_path / name))
            )
        until(lambda: len(slurm.queue()) == 36)
    assert (words(tmp_path / "calls"), len(set(slurm.queue("%F")))) == (["call"], 6)
