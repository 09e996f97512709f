"""`--dry-run` and `--product`."""

import os
import subprocess

import pytest
import yaml

from arraynode import Run
from tests.cli.shell import sh


def test_a_product_varies_its_last_flag_fastest_and_is_text_unless_typed(cli):
    cli("run --dir run --product z=007,no --product a=01,2 --input a:int", "true")
    assert [result["inputs"] for result in cli.results()] == [
        {"z": z, "a": a} for z in ("007", "no") for a in (1, 2)
    ]
    assert "--product a" in cli.refused("run --product a=1,x --input a:int", "true")
    assert "exactly one" in cli.refused("run --product a=1 --range 2", "true")


def test_the_lines_of_a_dry_run_do_in_a_shell_what_the_run_does(cli):
    flags, script = "--product x=it's,$HOME,a;b,* --const c=\"", sh("echo {{index}} {{x}} '{{c}}'")
    lines = cli(f"run --dry-run --cache cache --publish stdout=out/{{{{index}}}} {flags}", *script).stdout
    assert os.listdir(cli.cwd) == []
    pasted = subprocess.check_output(["sh"], input=lines, text=True, cwd=cli.cwd)
    assert pasted == cli(f"run {flags}", *script).stdout == '0 it\'s "\n1 $HOME "\n2 a;b "\n3 * "\n'


def test_a_dry_run_of_pods_prints_the_first_with_no_cluster(cli):
    flags = "run --dry-run --range 5 --executor kubernetes --image busybox --memory 64Mi --max-memory 1Gi"
    (task,) = yaml.safe_load(cli(flags, "echo", "{{item}}").stdout)["spec"]["containers"]
    assert (task["command"][4:], task["resources"]["limits"]["memory"]) == (["echo", "0"], "64Mi")
    batched = cli(f"{flags} --batch 3 --copilot-image copilot:1 --output-prefix s3://b/p", "echo", "{{item}}")
    assert [each["image"] for each in yaml.safe_load(batched.stdout)["spec"]["containers"]] == [
        "busybox",
        "copilot:1",
    ]
    assert os.listdir(cli.cwd) == []


def test_batch_auto_means_workers_and_a_folder_keeps_its_own_number(cli):
    cli("run --dir new --range 4 --batch auto", "true")
    cli("run --dir run --range 4 -j 1 --batch 2", "true")
    cli("run --dir run --range 4 -j 3 --batch auto", "true")
    assert [Run.open(cli.cwd / name).spec.batch for name in ("new", "run")] == ["auto", 2]
    assert "another batch" in cli.refused("run --dir new --range 4 --batch 2", "true")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch 0", "--batch takes a whole number from 1, or auto"),
        ("--slots 2", "--slots is for pods and Slurm. Here, -j"),
        ("--executor slurm --slots 0", "--slots"),
        ("--executor slurm --slots 5000", "slots must be a whole number from 1 to 1,024"),
        ("--executor slurm --slots 2 --batch 5", "batch must be auto, not 5"),
        ("--executor slurm --batch 2", "{{slot}} has a value only"),
    ],
)
def test_a_wrong_batch_or_number_of_slots_is_refused(cli, flags, message):
    assert message in cli.refused(f"run --dry-run --range 4 {flags}", "echo", "{{slot}}")


@pytest.mark.parametrize(("flags", "word"), [("--env A=1", "a"), ("", "b"), ("--executor slurm", "a")])
def test_a_dry_run_refuses_a_folder_that_the_run_would_refuse(cli, flags, word):
    cli("run --dir run --range 1", "echo", "a", "{{item}}")
    assert "holds a run with" in cli.refused(
        f"run --dir run --range 1 --dry-run {flags}", "echo", word, "{{item}}"
    )
