"""A repeated `run` brings its folder up to date."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.waiting import until

COUNTED = "echo {{item}} >> ran; "


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for name in "abc":
        Path(f"in/{name}").write_text(f"{name}\n")
    Path("settings").write_text("1\n")


def ran():
    names = sorted(Path("ran").read_text().split()) if Path("ran").exists() else []
    Path("ran").unlink(missing_ok=True)
    return names


def results(cli, folder="run"):
    return [json.loads(line) for line in cli(f"results {folder}").stdout.splitlines()]


@pytest.fixture
def run(cli):
    def run(script, flags="--glob in/*", **options):
        return cli(f"run --dir run {flags}", "sh", "-c", COUNTED + script, **options)

    return run


def test_one_line_says_what_is_kept_and_a_dry_run_lists_what_would_run(run):
    run("cat {{item}}")
    ran()
    Path("in/b").write_text("B\n")
    Path("in/aa").write_text("new\n")
    line = "run: kept 2 results; 1 input changed: in/b; 1 item is new\n"
    dry = run("cat {{item}}", "--dry-run --glob in/*")
    assert (dry.stderr, [each.split("'")[4] for each in dry.stdout.splitlines()]) == (line, ["in/aa", "in/b"])
    assert ran() == []
    done = run("cat {{item}}")
    assert (done.stdout, done.stderr.count(line), ran()) == ("a\nnew\nB\nc\n", 1, ["in/aa", "in/b"])
    assert run("cat {{item}}", "--dry-run --glob in/*").stdout == ""


def test_a_moved_result_keeps_its_files_its_logs_and_its_attempts(cli, run):
    script, flags = "cp {{item}} {{outputs.f}}; echo said {{item}} >&2", "--glob in/* --output f:file"
    run(script, flags)
    before = results(cli)[2]
    Path("in/a").unlink()
    run(script, flags)
    assert results(cli)[1] == before | {"index": 1}
    assert Path(before["outputs"]["f"]).read_text() == "c\n"
    assert "said in/c" in "".join((logs := cli("logs run 1")).stdout + logs.stderr)
    assert [json.loads(line) for line in Path("run/data/results.jsonl").read_text().splitlines()] == results(
        cli
    )
    cli("report run -o report.html")
    cli("rm run")
    assert not Path("run").exists()


def test_a_published_folder_follows_its_item(run):
    script = "mkdir -p {{outputs.d}}; cp {{item}} {{outputs.d}}/f"
    flags = "--glob in/* --output d:dir --publish d=out/{{item.name}}"
    run(script, flags)
    Path("in/a").unlink()
    Path("in/c").write_text("C\n")
    run(script, flags)
    assert Path("out/c/f").read_text() == "C\n"


@pytest.mark.parametrize("script", ["echo {{index}} {{item}}", "sh index.sh {{item}}"])
def test_a_task_that_uses_the_index_has_it_among_its_sources(run, script):
    Path("index.sh").write_text("echo $ARRAYNODE_INDEX $1")
    run(script)
    ran()
    Path("in/b").unlink()
    assert (run(script).stdout, ran()) == ("0 in/a\n1 in/c\n", ["in/c"])


def test_equal_items_each_keep_their_own_result(run):
    first = run("echo $$", "--items -", input="x\nx\ny\n").stdout.split()
    second = run("echo $$", "--items -", input="y\nx\nx\nx\n").stdout.split()
    assert (second[0], len(set(second)), set(first) < set(second)) == (first[2], 4, True)


def test_a_moved_project_and_a_fresh_checkout_keep_their_results(cli, tmp_path):
    def run(project):
        cli(
            "run --dir a --glob in/* --output f:file",
            "sh",
            "-c",
            COUNTED + "cat settings > {{outputs.f}}",
            cwd=project,
        )
        return cli("run --dir b --items-from a", "sh", "-c", "echo b >> ran; cat {{f}}", cwd=project).stdout

    Path("one").mkdir()
    shutil.move("in", "one")
    shutil.move("settings", "one")
    run(tmp_path / "one")
    shutil.copytree("one", "two", copy_function=shutil.copy)
    shutil.rmtree("one")
    assert run(tmp_path / "two") == "1\n" * 3
    assert len(Path("two/ran").read_text().split()) == 6


@pytest.mark.parametrize(
    "script",
    [
        "echo x | tee -a log",
        "sh append.sh log",
        "sed -i s/^/x/ {{item}}",
        "cp {{item}} out-{{item.name}}",
        "echo $API_TOKEN $SLURM_JOB_ID; cat /proc/uptime",
    ],
)
def test_what_tasks_write_and_what_a_shell_sets_reruns_nothing(run, monkeypatch, script):
    Path("append.sh").write_text('echo line >> "$1"')
    for name in "log", "out-a":
        Path(name).write_text("from before\n")
    for number in range(2):
        monkeypatch.setenv("API_TOKEN", f"secret {number}")
        monkeypatch.setenv("SLURM_JOB_ID", str(number))
        run(script)
        Path("log").write_text("rotated\n")
    assert ran() == ["in/a", "in/b", "in/c"]


def test_a_database_that_each_task_rewrites_reruns_nothing(run):
    Path("store.sh").write_text('sleep 0.7; date +%N > "$1"')
    Path("db").write_text("empty")
    for _ in range(2):
        run("sh store.sh db", "--glob in/* -j 1")
    assert len(ran()) == 3


def test_an_input_that_its_attempt_removed_counts_only_once_it_is_back(run):
    for _ in range(2):
        run("cat {{item}} && rm {{item}}", "--items -", input="in/a\n")
    assert ran() == ["in/a"]
    Path("in/a").write_text("again\n")
    assert run("cat {{item}} && rm {{item}}", "--items -", input="in/a\n").stdout == "again\n"


def test_a_variable_is_stored_only_as_a_salted_digest_and_only_its_name_is_said(run, monkeypatch):
    monkeypatch.setenv("MODEL", "first-value")
    run('test -n "$MODEL"')
    monkeypatch.setenv("MODEL", "second-value")
    said = run('test -n "$MODEL"').stderr
    assert "kept 0 results; the variable MODEL changed" in said
    assert not any(b"-value" in each.read_bytes() for each in Path("run").rglob("*") if each.is_file())


def test_an_edit_during_the_run_is_seen_even_if_it_is_undone(cli):
    script = (
        COUNTED
        + "[ {{item}} != 1 ] || until [ -e go ]; do sleep 0.02; done; cat settings; touch done{{item}}"
    )
    child = cli.start("run --dir run --range 3 -j 1", "sh", "-c", script)
    until(
        lambda: (
            list(Path("run/data/.sources").glob("*/0.json"))
            and '"successes":[[0' in Path("run/data/.sources/first/0.json").read_text()
        )
    )
    Path("settings").write_text("2\n")
    Path("go").touch()
    assert child.wait() == 0
    ran()
    Path("settings").write_text("1\n")
    assert (cli("run --dir run --range 3 -j 1", "sh", "-c", script).stdout, ran()) == ("1\n" * 3, ["1", "2"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_resume_keeps_what_is_stale_and_says_so_and_a_run_then_makes_only_that_again(cli, number):
    script = COUNTED + "[ {{item}} != 1 ] || until [ -e go ]; do sleep 0.02; done; cat settings"
    child = cli.start("run --dir run --range 3 -j 1", "sh", "-c", script)
    until(lambda: Path("run/run.db").exists() and Path("ran").exists() and "1" in Path("ran").read_text())
    until(lambda: json.loads(cli("status --json run").stdout)["counts"]["succeeded"])
    child.send_signal(number)
    child.wait()
    Path("settings").write_text("2\n")
    Path("go").touch()
    until(
        lambda: (
            Path("go").stat().st_ctime + 0.1 < Path(".").stat().st_ctime
            or Path("tick").touch()
            or Path("tick").unlink()
        )
    )
    resumed = cli("resume run")
    assert resumed.stdout.startswith("1\n")
    assert "1 of them stale; settings changed" in resumed.stderr
    ran()
    assert cli("run --dir run --range 3 -j 1", "sh", "-c", script).stdout == "2\n" * 3
    assert {"0"} <= set(ran()) <= {"0", "1"}


def test_a_stopped_run_with_more_items_is_ended_and_keeps_its_results(cli):
    script = COUNTED + "[ {{item}} != 1 ] || until [ -e go ]; do sleep 0.02; done; echo {{item}}"
    child = cli.start("run --dir run --range 2 -j 1", "sh", "-c", script)
    until(lambda: Path("ran").exists() and "1" in Path("ran").read_text())
    child.send_signal(signal.SIGINT)
    child.wait()
    ran()
    Path("go").touch()
    assert (cli("run --dir run --range 3", "sh", "-c", script).stdout, ran()) == ("0\n1\n2\n", ["1", "2"])


def test_reuse_always_keeps_stale_results_until_a_run_without_it(run):
    run("cat settings")
    Path("settings").write_text("2\n")
    Path("in/d").touch()
    kept = run("cat settings", "--glob in/* --reuse always")
    assert (kept.stdout, "kept 3 results, 3 of them stale" in kept.stderr) == ("1\n1\n1\n2\n", True)
    ran()
    assert (run("cat settings").stdout, ran()) == ("2\n" * 4, ["in/a", "in/b", "in/c"])


def test_depends_on_adds_a_folder(run):
    Path("lib").mkdir()
    for text, count in ("1", 1), ("1", 0), ("2", 1):
        Path("lib/module").write_text(text)
        assert run("cat lib/*", "--range 1 --depends-on lib").stdout == text
        assert len(ran()) == count
    assert "there is no nothing" in run("cat lib/*", "--range 1 --depends-on nothing", code=2).stderr


def test_a_failed_item_runs_again_only_once_a_source_of_it_has_changed(run):
    Path("in/b").write_text("bad")
    for _ in range(2):
        run("! grep -q bad {{item}}", code=1)
    assert ran() == ["in/a", "in/b", "in/c"]
    Path("in/b").write_text("good")
    run("! grep -q bad {{item}}")
    assert ran() == ["in/b"]


@pytest.mark.parametrize("name", ["0.json", "shelf.json"])
def test_a_damaged_record_makes_its_items_run_again_and_gives_no_other_items_result(cli, run, name):
    run("cat {{item}}")
    Path("in/a").unlink()
    run("cat {{item}}")
    (damaged,) = Path("run/data/.sources").glob(f"*/{name}")
    damaged.write_text(damaged.read_text().replace("1", "2", 3))
    Path("in/0").write_text("0\n")
    ran()
    assert run("cat {{item}}").stdout == "0\nb\nc\n"
    assert "in/0" in ran()


def test_a_sliding_window_does_not_grow_the_folder(cli):
    sizes = []
    for day in range(12):
        items = "\n".join(map(str, range(day * 2, day * 2 + 6)))
        cli(
            "run --dir run --items - --output f:file",
            "sh",
            "-c",
            "head -c 100000 /dev/zero > {{outputs.f}} # {{item}}",
            input=items,
        )
        sizes.append(sum(each.stat().st_size for each in Path("run").rglob("*") if each.is_file()))
    assert sizes[-1] < sizes[2] + 50_000


def test_a_chain_runs_again_only_what_read_a_replaced_result(cli, run):
    def downstream(command="run --dir next --items-from run"):
        words = ("sh", "-c", "echo {{item}} >> ran; echo got {{item}}") if "run --" in command else ()
        ran()
        return cli(command, *words).stdout, ran()

    run("cat {{item}}")
    downstream()
    Path("in/b").write_text("B\n")
    run("cat {{item}}")
    assert downstream() == ("got a\ngot B\ngot c\n", ["B"])
    Path("in/0").write_text("0\n")
    run("cat {{item}}")
    assert downstream("retry next") == ("got 0\ngot a\ngot B\ngot c\n", ["0"])
    assert downstream()[1] == []


def test_an_unchanged_run_reads_no_input(run, monkeypatch):
    run("cat {{item}}")
    real = os.open
    monkeypatch.setattr(
        os,
        "open",
        lambda path, *rest, **options: real(path if "/in/" not in str(path) else "", *rest, **options),
    )
    assert "nothing is run" in run("cat {{item}}").stderr


@pytest.mark.parametrize("count", [1, 2])
def test_a_line_that_is_added_under_every_attempt_makes_no_log_of_a_file(cli, count):
    script = "cat settings; echo >> started; until [ -e go ]; do sleep 0.02; done"
    child = cli.start(flags := f"run --dir run --range {count} -j 2", "sh", "-c", script)
    until(lambda: Path("started").exists() and len(Path("started").read_text()) == count)
    with Path("settings").open("a") as file:
        file.write("2\n")
    cli.go()
    child.wait()
    assert cli(flags, "sh", "-c", script).stdout == "1\n2\n" * count


def test_a_file_that_one_task_overwrites_costs_one_more_run_and_is_named(run):
    Path("note.sh").write_text('date +%N > "$1"')
    Path("last").write_text("none")
    said = "".join(run("sh note.sh last", "--range 1").stderr for _ in range(4))
    assert (ran(), said.count("the tasks seem to write 'last'")) == (["0", "0"], 1)


@pytest.mark.parametrize("script", ["cat {{item}} > out-{{item.name}}", "cp {{item}} out-{{item.name}}"])
def test_an_undone_edit_does_not_bring_back_a_result_whose_file_was_overwritten(run, script):
    for text in "a\n", "edited\n", "a\n":
        Path("in/a").write_text(text)
        run(script)
    assert Path("out-a").read_text() == "a\n"
