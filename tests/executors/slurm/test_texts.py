"""What is written for Slurm and read from it. No cluster is needed."""

import time

import pytest

from arraynode import ArraySpec, Host, MapPhase, PodOptions, SlurmExecutor, Task
from arraynode.executors import Stage, Verdict
from arraynode.executors.slurm.commands import Refused, Unreadable
from arraynode.executors.slurm.queue import ArrayTask, tasks_in
from copilot.cli import MAYBE_OUT_OF_MEMORY

POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
OUT_OF_REACH = "can't be reached now, or it is an invalid entry for --cluster."
REST = "|RUNNING|0:0|0|N/A|n1|main|None|\n"
OURS = f"arraynode-ab-0-0+1|7|0{REST}"


def spec(**fields):
    task = Task(command=["true"], inputs={"n": "int"})
    return ArraySpec(name="map", task=task, items={"n": range(9)}, **{"output_prefix": "out"} | fields)


def state_of(state, status="0:0", restarts=0):
    ((_, task),) = tasks_in(f"arraynode-ab-0-0+1|7|0|{state}|{status}|{restarts}|1000|n1|main|None|\n")
    return task.job_state()


@pytest.mark.parametrize(
    ("states", "stage", "verdict"),
    [
        ("PENDING CONFIGURING RESV_DEL_HOLD", Stage.QUEUED, None),
        (
            "RUNNING COMPLETING SUSPENDED STOPPED SIGNALING STAGE_OUT RESIZING NEW_IN_2040",
            Stage.RUNNING,
            None,
        ),
        ("COMPLETED", Stage.ENDED, None),
        ("BOOT_FAIL CANCELLED FAILED NODE_FAIL PREEMPTED REVOKED TIMEOUT", Stage.ENDED, Verdict.SYSTEM),
        ("OUT_OF_MEMORY", Stage.ENDED, Verdict.USER),
        ("DEADLINE", Stage.ENDED, Verdict.PERMANENT),
    ],
)
def test_every_state_is_read(states, stage, verdict):
    for state in map(state_of, states.split()):
        assert (state.stage, state.ending and state.ending.verdict) == (stage, verdict)


@pytest.mark.parametrize(
    ("printed", "meant"),
    [
        ("3:0", "3:0"),
        ("768", "3:0"),
        ("0:53", "0:53"),
        ("53", "0:53"),
        ("", "0:0"),
        ("1:0", None),
        ("256", None),
    ],
)
def test_an_exit_code_is_read_as_each_version_prints_it(printed, meant):
    ending = state_of("FAILED", status=printed).ending
    assert (ending and ending.cause) == (meant and f"its job ended as {meant}")


def test_a_kill_that_slurm_does_not_lay_to_the_job_is_a_system_failure():
    ending = state_of("FAILED", status=f"{MAYBE_OUT_OF_MEMORY}:0").ending
    assert (ending.verdict, ending.cause) == (Verdict.SYSTEM, "a program on its node was killed for memory")


def test_what_else_the_queue_tells():
    assert state_of("REQUEUE_HOLD", restarts=1).ending.cause == "requeued by Slurm"
    assert state_of("NODE_FAIL").may_run_on
    assert not state_of("PREEMPTED").may_run_on
    assert state_of("COMPLETING").lost == (1120, "Slurm job 7_0", "is stuck in COMPLETING")


def test_an_array_whose_pending_tasks_were_all_cancelled_has_none():
    assert not list(tasks_in("arraynode-ab-0-0+1|7|N/A|CANCELLED|0:0|0|1000||main|None|\n"))


def test_a_task_holds_up_others_until_a_while_after_its_end():
    now = int(time.time())
    tasks = [
        ("PENDING", "N/A", ""),
        ("RUNNING", 1000, "n1"),
        ("COMPLETED", now, "n1"),
        ("COMPLETED", 1000, "n1"),
    ]
    held = [
        ArrayTask("7_0", state, ended_at=str(end), node=node).may_hold_up_others for state, end, node in tasks
    ]
    assert held == [False, True, True, False]


def test_a_completing_task_is_cancelled_only_if_it_was_requeued():
    assert [ArrayTask("7_0", "COMPLETING", restarts=n).may_yet_run for n in (0, 1)] == [False, True]


def test_only_our_arrays_are_read_and_each_task_names_its_job():
    listing = (
        f"bash|5|N/A{REST}my|array|6|1{REST}arraynode-ab-203-2+100|7|4{REST}arraynode-cd-0-0+1|8|10{REST}"
    )
    assert [(name, task.id) for name, task in tasks_in(listing)] == [("ab-603-2", "7_4"), ("cd-10-0", "8_10")]


@pytest.mark.parametrize(
    ("printed", "tasks"),
    [("2-4", [2, 3, 4]), ("0,3-4,9", [0, 3, 4, 9]), ("1-7:3", [1, 4, 7]), ("0-1%5", [0, 1])],
)
def test_pending_tasks_share_a_line(printed, tasks):
    listing = f"CLUSTER: gpu\narraynode-ab-0-0+1|7|{printed}{REST}"
    assert [task.id for _, task in tasks_in(listing)] == [f"7_{task}" for task in tasks]


@pytest.mark.parametrize(
    "name",
    ["", "a|\nb", "\n\n", "|" * 12 + "\nb", "arraynode-driver", "a\rb\x0cc", "watch arraynode-ab-0-0+1"],
)
def test_the_name_of_another_job_hides_none_of_ours(name):
    other = f"{name}|5|N/A{REST}"
    assert [task.id for _, task in tasks_in(other + OURS + other)] == ["7_0"]


@pytest.mark.parametrize(
    "line",
    [
        OURS.replace("0:0", "exit 3").strip(),
        OURS.replace("|7|0|", "|7|0,2,...|").strip(),
        OURS.replace("|7|0|", "|7|N/A|").strip(),
        OURS.replace("RUNNING", "?").strip(),
        f"gpu {OURS}".strip(),
        OURS[:30],
        "   7_0  main arraynod  root  R  0:01  1 n1",
        '{"jobs": []}',
    ],
)
@pytest.mark.parametrize("after", ["", OURS])
def test_a_line_that_may_be_ours_and_cannot_be_read_is_quoted(line, after):
    with pytest.raises(Unreadable) as raised:
        list(tasks_in(f"{line}\n{after}"))
    assert raised.value.reason == f"squeue printed what arraynode cannot read: {line!r}"


@pytest.mark.parametrize(
    ("said", "is_limit", "may_pass"),
    [
        (f"AssocMaxSubmitJobLimit\n{POLICY}", True, False),
        (POLICY, True, False),
        (f"QOSMaxWallDurationPerJobLimit\n{POLICY}", False, False),
        (f"MaxGRESPerAccount\n{POLICY}", False, False),
        (f"MaxCpuRunMinsPerUser\n{POLICY}", False, False),
        (f"MaxSubmitJobsPerAccount\n{POLICY}", True, False),
        (f"'gpu' {OUT_OF_REACH}", False, True),
        (f"No cluster 'gpu' known by database.\n'gpu' {OUT_OF_REACH}", False, False),
        ("There is a problem talking to the database: Connection refused.", False, True),
        ("Invalid account or account/partition combination specified", False, False),
        ('Invalid numeric value "x" for --sockets-per-node.', False, False),
        ("Unable to contact slurm controller (connect failure)", False, True),
        ("Zero Bytes were transmitted or received", False, True),
        ("", False, True),
    ],
)
def test_refusals_are_told_apart(said, is_limit, may_pass):
    refused = Refused("sbatch", said)
    assert (refused.is_submit_limit, refused.may_pass) == (is_limit, may_pass)


@pytest.mark.parametrize(
    "option",
    ["--job-name=x", "--job=x", "-Jx", "-o log", "--wrap true", "qos", "--qos=a\n#SBATCH -H", "--qos=a\r"],
)
def test_an_option_that_would_do_harm_is_refused(option):
    with pytest.raises(ValueError, match=r"sbatch|printable"):
        SlurmExecutor(sbatch=[option])


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"output_prefix": "s3://bucket/out"}, "not a URL"),
        ({"batch": 10_001}, "at most 10,000"),
        ({"pod": PodOptions(resources={"memory": "1Gi"})}, "--mem-per-cpu, not both"),
    ],
)
def test_a_map_that_could_not_run_is_refused(fields, complaint):
    with SlurmExecutor(sbatch=["--mem-per-cpu=1G"]) as executor, pytest.raises(ValueError, match=complaint):
        executor.check(spec(**fields))


def test_the_script_has_the_resources_and_no_variable(monkeypatch):
    monkeypatch.setenv("SBATCH_ACCOUNT", "lab")
    pod = PodOptions(resources={"cpu": "1500m", "memory": "1G", "nvidia.com/gpu": 2}, env={"TOKEN": "hush"})
    with SlurmExecutor(sbatch=["-t 5", "--exclusive"]) as executor:
        script = executor.script(spec(pod=pod, timeout_seconds=3600))
    options = [line.removeprefix("#SBATCH --") for line in script.splitlines()[1:7]]
    assert options == ["account=lab", "time=5", "exclusive", "cpus-per-task=2", "mem=954M", "gres=gpu:2"]
    assert "hush" not in script
    assert script.count("--time") == 1


def test_a_machine_without_slurm_fails_the_map(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with SlurmExecutor() as executor, Host(executor) as host:
        status = host.submit(spec(output_prefix=str(tmp_path / "out"))).wait(60)
    assert status.phase is MapPhase.FAILED
    assert "squeue is not on PATH" in status.reason
