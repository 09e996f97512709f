"""A site's limits. Those of accounting need its database, so scripts say what Slurm 24.11 says with one."""

import re

import pytest

from arraynode import MapPhase, PodOptions
from arraynode.executors.slurm.limits import never_lifts
from tests.executors.slurm.outcomes import printed, reason_of_failure, words
from tests.waiting import until

POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
TIME_LIMIT = '/usr/bin/squeue --noheader --format=%l --job="$SLURM_ARRAY_JOB_ID"_"$SLURM_ARRAY_TASK_ID"'
READ_MINUTES = (
    """cat > script; minutes=$(sed -n 's/^#SBATCH --time=//p' script); echo ${minutes:-none} >> asked"""
)

FOR_EVER = """QOSMaxWallDurationPerJobLimit AssocMaxCpuPerJobLimit QOSMaxGRESPerJob AssocMaxMemPerNode
    QOSMaxCpuMinutesPerJobLimit QOSMinCpuNotSatisfied QOSMinGRES MaxMemPerLimit PartitionTimeLimit
    PartitionNodeLimit PartitionConfig QOSNotAllowed AccountNotAllowed"""
DEAD_ENDS = "DependencyNeverSatisfied BadConstraints InvalidQOS ReservationDeleted"
FOR_NOW = """None Priority Resources Dependency BeginTime Licenses JobHeldUser PartitionDown ReqNodeNotAvail
    QOSMaxJobsPerUserLimit QOSMaxCpuPerUserLimit QOSMaxNodePerUserLimit AssocMaxJobsLimit AssocGrpCpuLimit
    QOSGrpCPURunMinutesLimit MaxGRESPerAccount MaxJobsPerAccount JobArrayTaskLimit InvalidAccount"""


@pytest.mark.parametrize(
    ("reasons", "alone", "with_alternatives"),
    [(FOR_EVER, True, False), (DEAD_ENDS, True, True), (FOR_NOW, False, False)],
    ids=["for ever", "dead ends", "for now"],
)
def test_reasons_are_told_apart(reasons, alone, with_alternatives):
    for reason in reasons.split():
        answers = [never_lifts(reason, has_alternatives=each) for each in (False, True)]
        assert answers == [alone, with_alternatives], reason


@pytest.fixture
def hold(wrap):
    """Has each job for which a shell test holds pend with that reason."""

    def hold(condition, reason):
        wrap("sbatch", f'{READ_MINUTES}; "$real" "$@" $(test {condition} && echo --hold) < script')
        wrap("squeue", f'"$real" "$@" | sed s/JobHeldUser/{reason}/')

    return hold


def test_a_job_that_its_partition_never_starts_fails_the_map(start_slurm, start, tmp_path):
    slurm = start_slurm("PartitionName=small Nodes=ALL MaxTime=10 MaxNodes=1")
    ended = slurm.run("sbatch", "--parsable", "--output=/dev/null", "--wrap=true").strip()
    for option, limit in [
        ("--time=11", "PartitionTimeLimit"),
        ("--nodes=2", "Partition(NodeLimit|Config)"),
        (f"--dependency=afternotok:{ended}", "DependencyNeverSatisfied"),
    ]:
        options, out = {"partition": "small", "sbatch": [option]}, str(tmp_path / option)
        run = start("true", 12, executor=options, output_prefix=out, keep_going=True)
        assert re.search(limit, reason_of_failure(run))
        assert slurm.queue() == []


def test_a_job_with_a_second_partition_waits_for_that_one(start_slurm, start, hold):
    slurm = start_slurm("PartitionName=short Nodes=ALL MaxTime=10")
    hold("always", "PartitionTimeLimit")
    run = start("echo ran", executor={"partition": "main,short", "sbatch": ["--time=60"]})
    until(lambda: "PartitionTimeLimit" in run.status.waiting)
    slurm.run("scontrol", "release", *slurm.queue())
    assert printed(run) == ["ran\n"]


def test_a_limit_that_other_jobs_use_up_is_waited_for(slurm, start, hold):
    hold("always", "QOSMaxCpuPerUserLimit")
    run = start("echo $ARRAYNODE_ATTEMPT", timeout_seconds=3600)
    until(lambda: "QOSMaxCpuPerUserLimit" in run.status.waiting)
    slurm.run("scontrol", "release", *slurm.queue())
    assert printed(run) == ["0\n"]


@pytest.mark.parametrize(("timeout_seconds", "asked"), [(None, ["none"]), (60, ["7", "none"])])
def test_a_limit_that_sbatch_names_fails_the_map(slurm, start, wrap, tmp_path, timeout_seconds, asked):
    wrap("sbatch", f'{READ_MINUTES}; printf "sbatch: error: %s\\n" MaxGRESPerAccount "{POLICY}" >&2; exit 1')
    assert "MaxGRESPerAccount" in reason_of_failure(start("true", 3, timeout_seconds=timeout_seconds))
    assert words(tmp_path / "asked") == asked


@pytest.mark.parametrize(
    ("refusal", "asked", "granted"),
    [
        (f"QOSMaxWallDurationPerJobLimit\\n{POLICY}", ["66", "60", "30", "30"], "30:00"),
        (
            "Requested time limit is invalid (missing or exceeds some limit)",
            ["66", "60", "30", "30"],
            "30:00",
        ),
        ("Unspecified error", ["66", "none", "none"], "UNLIMITED"),
    ],
)
def test_our_time_limit_gets_no_map_refused(slurm, start, wrap, tmp_path, refusal, asked, granted):
    refuse = f'printf "{refusal}\\n" >&2; exit 1'
    wrap("sbatch", f'{READ_MINUTES}; test ${{minutes:-0}} -le 30 || {{ {refuse}; }}; "$real" "$@" < script')
    run = start(TIME_LIMIT, 2, timeout_seconds=3600, parallelism=1, system_retries=0)
    # Slurm's backfill scheduler gives a job with no limit a year, and its main scheduler does not.
    limits = [each.replace("365-00:00:00", "UNLIMITED") for each in printed(run)]
    assert (limits, words(tmp_path / "asked")) == ([f"{granted}\n"] * 2, asked)


@pytest.mark.parametrize("limit", ["QOSMaxWallDurationPerJobLimit", "AssocMaxCpuMinutesPerJobLimit"])
def test_our_time_limit_holds_no_job_for_ever(slurm, start, hold, tmp_path, limit):
    hold("$minutes -gt 120", limit)
    run = start(TIME_LIMIT, 3, batch=3, timeout_seconds=3600, system_retries=0)
    assert (printed(run), words(tmp_path / "asked")) == (["2:00:00\n"] * 3, ["186", "180", "120"])
    assert slurm.queue() == []


def test_minutes_that_many_jobs_share_leave_a_job_the_time_of_one_item(start_slurm, start, hold, tmp_path):
    slurm = start_slurm()
    hold("always", "QOSGrpCPURunMinutesLimit")
    run = start(TIME_LIMIT, 2, batch=2, timeout_seconds=3600, system_retries=0)
    until(lambda: "66" in words(tmp_path / "asked") and "QOSGrpCPURunMinutesLimit" in run.status.waiting)
    slurm.run("scontrol", "release", *slurm.queue())
    assert (printed(run), words(tmp_path / "asked")) == (["1:06:00\n"] * 2, ["126", "120", "66"])


def test_doubled_memory_that_a_limit_holds_fails_only_its_item(slurm, start, hold):
    hold("$(grep -c mem=200M script) = 1", "QOSMaxMemoryPerJob")
    pod = PodOptions(resources={"memory": "100Mi"}, max_memory="1Gi")
    script = "test {{n}} = 0 || head -c 200M /dev/zero | tail"
    status = start(script, 2, pod=pod, min_successes=1).wait(120)
    assert (status.phase, "QOSMaxMemoryPerJob" in status.subtask(1).cause) == (MapPhase.SUCCEEDED, True)


def test_a_held_job_of_an_earlier_runner_is_replaced(cli, slurm, wrap, tmp_path):
    wrap("sbatch", '"$real" "$@" $(test -e resumed || echo --hold)')
    wrap("squeue", '"$real" "$@" | sed "$(test -e resumed && echo s/JobHeldUser/QOSMaxCpuPerJobLimit/)"')
    runner = cli.start("run --dir run --executor slurm --range 1 --system-retries 0", "echo", "ran")
    until(slurm.queue, pause_seconds=0.2)
    runner.kill()
    runner.wait()
    (tmp_path / "resumed").touch()
    assert (cli("resume run").stdout, slurm.queue()) == ("ran\n", [])
