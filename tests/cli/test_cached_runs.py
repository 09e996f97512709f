"""`run --cache`, with local processes and with pods."""

import csv
import random

import pytest

from arraynode import Run
from tests.cli.shell import sh


@pytest.mark.timeout(300)
@pytest.mark.parametrize("rows", [50, pytest.param(1000, marks=pytest.mark.slow)])
def test_of_shuffled_rows_only_the_3_changed_files_run_and_a_changed_constant_runs_all(cli, tmp_path, rows):
    names = [f"{number}.txt" for number in range(rows)]
    for name in names:
        (tmp_path / name).write_text(f"{name}\n")

    def run(folder, word):
        (tmp_path / "rows.csv").write_text("\n".join(["reads", *names]))
        (tmp_path / "ran").write_text("")
        flags = f"run --dir {folder} --items rows.csv --input reads:file --const word={word} --cache cache"
        done = cli(flags, *sh("echo {{reads.name}} >> ran; read text < {{reads}}; echo {{word}} $text"))
        assert done.stdout == "".join(f"{word} {(tmp_path / name).read_text()}" for name in names)
        return sorted((tmp_path / "ran").read_text().split())

    assert run("first", "a") == sorted(names)
    changed = sorted(names[number] for number in (17, rows // 2, -1))
    for name in changed:
        (tmp_path / name).write_text(f"new {name}\n")
    random.Random(7).shuffle(names)
    assert run("second", "a") == changed
    assert cli(f"logs second {names.index('3.txt')}").stdout == "a 3.txt\n"
    assert run("third", "b") == sorted(names)


@pytest.mark.timeout(600)
def test_pods_share_a_cache_in_a_bucket(pods, cli, cluster, tmp_path):
    script = "cat {{item}} > {{outputs.copy}}; hostname"

    def run(folder, **texts):
        (tmp_path / f"{folder}-in").mkdir()
        for name, text in texts.items():
            (tmp_path / f"{folder}-in" / name).write_text(text)
        flags = (
            f"{pods.with_copilot} --dir {folder} --output-prefix {cluster.prefix}/{folder}"
            f" --glob {folder}-in/* --output copy:file --cache s3://{cluster.bucket}/cache --batch 2"
        )
        hosts = pods.ended(pods.start(flags, script))[0].split()
        copies = [cluster.s3.cat_file(each["outputs"]["copy"]).decode() for each in cli.results(folder)]
        assert copies == list(texts.values())
        return hosts

    first = run("first", b="kept", c="old")
    second = run("second", b="kept", c="new")
    assert second[0] == first[0]
    assert second[1] != first[1]


def test_hits_show_in_the_summary_the_status_and_every_form_of_the_results(cli):
    first = cli("run --dir first --range 2 --cache cache", "echo", "{{item}}")
    assert (
        "cache" not in first.stderr + cli("results first").stdout + cli("results first --format csv").stdout
    )
    assert cli.status("first")["cached"] == 0

    second = cli("run --dir run --range 3 --cache cache", "echo", "{{item}}")
    assert "cached: 2 of the results" in second.stderr
    assert "cached: 2 of the results" in cli("status run").stdout
    assert cli.status()["cached"] == 2
    cli("report run -o page.html")
    assert "cached: 2 of the results" in (cli.cwd / "page.html").read_text()
    assert [list(line.items())[6:] for line in cli.results()] == [[("cached", True)]] * 2 + [[]]
    assert (cli.cwd / "run/data/results.jsonl").read_text() == cli("results run").stdout
    assert cli("results run --field cached").stdout.split() == ["true", "true", "false"]
    rows = list(csv.reader(cli("results run --format csv").stdout.splitlines()))
    assert [row[5:] for row in rows] == [["error", "cached"], ["", "true"], ["", "true"], ["", "false"]]
    assert [result.cached for result in Run.open(cli.cwd / "run").follow()] == [True, True, False]


def test_hits_of_a_stream_show_too_and_an_input_called_cached_keeps_its_name(cli):
    (cli.cwd / "rows.csv").write_text("cached,n\nno,1\n")
    for folder in ("first", "run"):
        cli(f"run --dir {folder} --items rows.csv --stream --cache cache", "echo", "{{cached}}")
    assert cli("results run --field cached").stdout == "no\n"
    assert cli("results run --field result.cached").stdout == "true\n"
    header = cli("results run --format csv").stdout.splitlines()[0]
    assert header == "index,phase,attempts,cached,n,stdout,error,result.cached"
