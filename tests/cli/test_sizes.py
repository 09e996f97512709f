"""`--memory '{{mem}}'` and its like, on local processes, Slurm and pods."""

import pytest

from tests.cli.shell import sh

ON_SLURM = "run --dir run --items s.csv --executor slurm"


def sheet(cli, *rows):
    (cli.cwd / "s.csv").write_text("".join(f"{row}\n" for row in rows))


def errors(cli):
    return [result["error"] for result in cli.results()]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--memory {{gb}}Gi", "item 1 (row 2 of the items): input 'gb': memory must be a quantity"),
        ("--memory {{gb}}", "input 'gb': memory of '4' is under a megabyte"),
        ("--memory 4000", "memory of '4000' is under a megabyte"),
        ("--gpu {{gpus}}", "names no input: the inputs are name, gb"),
        ("--timeout {{name}}", "item 0 (row 1 of the items): input 'name': timeout takes a time"),
    ],
)
def test_a_wrong_size_is_refused_before_anything_is_written(cli, flags, message):
    sheet(cli, "name,gb", "a,4", "b,lots")
    assert message in cli.refused(f"{ON_SLURM} {flags}", "echo", "{{name}}")
    assert not (cli.cwd / "run").exists()


def test_a_dry_run_shows_the_size_of_the_first_job_or_of_a_worker(cli):
    sheet(cli, "name,Mem GB,limit", "a,3,10h", "b,1,1m", "c,1,1m")
    flags = "--dry-run --memory {{mem_gb}}Gi --timeout {{limit}}"
    assert {"--mem=3072M", "--time=606"} <= set(cli(f"{ON_SLURM} {flags}", "true").stdout.split())
    assert {"--mem=2048M", "--time=60"} <= set(cli(f"{ON_SLURM} {flags} --slots 2", "true").stdout.split())
    assert "3Gi" in cli(f"run --items s.csv --executor kubernetes --image i {flags}", "true").stdout


@pytest.mark.parametrize("batch", ["1", "auto"])
def test_a_repeated_run_with_a_corrected_timeout_runs_only_the_item_that_failed(cli, batch):
    flags = f"run --dir run --items s.csv --timeout {{{{limit}}}} --batch {batch}"
    script = sh("sleep 0.5; [ -e mended -o {{name}} = a ] || sleep 600; echo {{name}} >> ran")
    sheet(cli, "name,limit", "a,off", "b,0.1s")
    assert "timed out: item 1" in cli(flags, *script, code=1).stderr
    sheet(cli, "name,limit", "a,off", "b,1m")
    (cli.cwd / "mended").touch()
    cli(flags, *script)
    assert (cli.cwd / "ran").read_text() == "a\nb\n"


def test_slurms_jobs_have_their_items_sizes_and_one_that_is_too_large_fails_alone(cli, slurm):
    sheet(cli, "mb,cpus", "200,1", "300,2", "100,64", "200,1")
    script = sh("echo $SLURM_MEM_PER_NODE $SLURM_CPUS_PER_TASK")
    done = cli(f"{ON_SLURM} -j 4 --memory {{{{mb}}}}Mi --cpu {{{{cpus}}}}", *script, code=1)
    assert done.stdout == "200 1\n300 2\n200 1\n"
    assert [bool(error) for error in errors(cli)] == [False, False, True, False]


def test_slurms_workers_have_the_usual_size_and_a_larger_item_has_its_own_job(cli, slurm):
    sheet(cli, "mb,limit", "150,1m", "900,1m", "150,0.2s", "140,1m")
    script = sh("[ {{index}} != 2 ] || sleep 600; echo $SLURM_MEM_PER_NODE")
    done = cli(f"{ON_SLURM} -j 2 --slots 2 --memory {{{{mb}}}}Mi --timeout {{{{limit}}}}", *script, code=1)
    assert (done.stdout, "timed out: item 2" in done.stderr) == ("300\n900\n300\n", True)
