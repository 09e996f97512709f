"""Maps on a real cluster: their results, and how they stop and go on."""

import signal
from pathlib import Path

import pytest

from tests.cli.pods import HELD, until
from tests.cli.shell import sh


def with_contents(result, read):
    outputs = result["outputs"]
    parts = [read(part) for part in outputs["parts"]]
    return result | {"outputs": outputs | {"upper": read(outputs["upper"]), "parts": parts}}


@pytest.mark.timeout(600)
def test_a_map_over_40_files_equals_the_local_run(pods, cli, cluster, tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(40):
        (tmp_path / f"in/it's {number:02}.txt").write_text(f"line {number}\n" * (number % 5 + 1))
    (tmp_path / "head.txt").write_text("head\n")
    flags = (
        "--glob in/*.txt --const head=head.txt --input head:file"
        " --output lines:int --output upper:file --output parts:list[file] -j 4"
    )
    script = (
        "echo {{item.name}}; wc -l < {{item}} > {{outputs.lines}};"
        "cat {{head}} {{item}} | tr a-z A-Z > {{outputs.upper}};"
        "head -n 1 {{item}} > {{outputs.parts}}/0.txt; echo {{index}} > {{outputs.parts}}/1.txt"
    )
    local = cli(f"run --dir local {flags}", *sh(script))
    runner = pods.start(f"{pods.with_copilot} {flags}", script)
    runner.wait(timeout=560)
    assert pods.ended(runner)[0] == local.stdout
    expected = [with_contents(each, lambda path: Path(path).read_bytes()) for each in cli.results("local")]
    assert [with_contents(each, cluster.s3.cat_file) for each in cli.results()] == expected
    assert len(expected) == 40
    again = cli(f"{pods.with_copilot} {flags}", *sh(script))
    assert (again.stdout, "nothing is run" in again.stderr) == (local.stdout, True)


def test_a_map_with_no_data_needs_no_bucket_and_its_pods_have_what_the_flags_say(
    pods, cli, cluster, tmp_path
):
    cluster.kubectl("create", "secret", "generic", "token", "--from-literal=TOKEN=s3cret")
    (tmp_path / "pod.yaml").write_text("kind: Pod\nspec:\n  hostname: templated\n")
    flags = "--range 2 --env A=$(HOME) --secret token --pod-template pod.yaml --cpu 50m --memory 32Mi"
    script = "echo {{item}} $A ${#TOKEN} $(hostname); [ {{item}} = 0 ] || { echo oops >&2; exit 3; }"
    stdout, stderr = pods.ended(pods.start(f"{pods.plain} {flags}", script), code=1)
    # Kubernetes keeps one log for both streams, in no set order.
    assert sorted(stdout.splitlines()) == ["0 $(HOME) 6 templated", "1 $(HOME) 6 templated", "oops"]
    assert "exit code 3: item 1" in stderr
    assert stderr.count("oops") == 1
    assert cli("logs run 0").stdout == "0 $(HOME) 6 templated\n"
    assert "From 2 attempts" in cli("report run -o -").stdout
    assert cluster.s3.ls(cluster.bucket) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_pods_outlive_their_runner_and_a_resume_adopts_them(pods, cli, cluster, number):
    runner = pods.start(f"{pods.plain} --range 3 -j 2", "[ {{item}} = 2 ] && exit; " + HELD)
    first, second = pods.running(2)
    runner.send_signal(number)
    assert ("keep running" in runner.communicate()[1]) == (number == signal.SIGINT)
    assert "keep running" in cli("status run").stdout
    assert pods.names() == [first, second]
    pods.go(first)
    until(lambda: "Succeeded" in cluster.kubectl("get", "pod", first, "--output=jsonpath={.status.phase}"))
    runner = cli.start("resume run")
    until(lambda: cli.status()["counts"]["succeeded"] >= 1)
    pods.go(second)
    assert pods.ended(runner)[0] == "up\nup\n"
    assert pods.attempts() == [1, 1, 1]


@pytest.mark.parametrize("has_runner", [True, False])
def test_an_abort_leaves_no_pod(pods, cli, has_runner):
    runner = pods.start(f"{pods.with_copilot} --range 5 -j 1 --output n:int", HELD)
    pods.running(1)
    if not has_runner:
        runner.kill()
        runner.wait()
    assert ("in use" if has_runner else "may still have pods") in cli.refused("rm run --data")
    cli("abort run")
    pods.ended(runner, code=1 if has_runner else -signal.SIGKILL)
    assert [result["phase"] for result in cli.results()] == ["aborted", *["pending"] * 4]
    assert cli("rm run --data").stderr == ""
    assert pods.cluster.s3.find(pods.cluster.prefix) == []


def test_a_missing_bucket_is_named_before_any_pod_starts(pods, cluster, tmp_path):
    runner = pods.start(
        f"{pods.with_copilot} --range 50 --output-prefix s3://no-{cluster.bucket}/run", "true"
    )
    (line,) = pods.ended(runner, code=2)[1].splitlines()
    assert f"no such bucket: no-{cluster.bucket}" in line
    assert list(tmp_path.iterdir()) == []


def test_wrong_storage_keys_are_named_before_any_pod_starts(pods, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    (line,) = pods.ended(pods.start(f"{pods.with_copilot} --range 50", "true"), code=2)[1].splitlines()
    assert "cannot be used" in line
    assert "signature" in line
    assert list(tmp_path.iterdir()) == []


def test_a_stream_on_pods_feeds_another_run_on_pods(pods, cli, cluster, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"{name}\n")
    first = f"{pods.with_copilot} --dir first --output-prefix {cluster.prefix}/first --output upper:file"
    script = "tr a-z A-Z < {{item}} > {{outputs.upper}}"
    cli(f"{first} --items - --stream --input item:file", *sh(script), input="a\nb\n")
    second = f"{pods.with_copilot} --output-prefix {cluster.prefix}/second --items-from first"
    assert cli(second, "cat", "{{upper}}").stdout == "A\nB\n"


def test_a_repeated_run_uploads_and_runs_only_what_has_changed(pods, cli, cluster, tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(f"{name}\n")
    flags = f"{pods.with_copilot} --glob *.txt --output f:file --batch auto -j 1"
    script = "cp {{item}} {{outputs.f}}; cat {{item}}"
    pods.ended(pods.start(flags, script))
    (tmp_path / "a.txt").unlink()
    (tmp_path / "c.txt").write_text("C\n")
    stdout, stderr = pods.ended(pods.start(flags, script))
    assert (stdout, "kept 1 result; 1 input changed: c.txt" in stderr) == ("b\nC\n", True)
    assert [cluster.s3.cat_file(each["outputs"]["f"]) for each in cli.results()] == [b"b\n", b"C\n"]
    assert sum(name.endswith(".txt") for name in cluster.s3.find(f"{cluster.prefix}/inputs")) == 2
