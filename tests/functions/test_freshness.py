"""What a result in a function's `dir` is made from, and when it is made again."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import arraynode
from arraynode import LocalExecutor
from arraynode.storage.results.calls import CallJournal
from copilot.formats.calls import Kind, append_block, decode, read_blocks

SAMPLES = Path(__file__).parents[1] / "samples/python-map"


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture(params=["local", "inline"])
def executor(request):
    return request.param


def write(**texts):
    for name, text in texts.items():
        Path(name).write_text(text)


def noting(function):
    """The function, with a line in a ledger for each call."""

    def noted(*arguments):
        with open("ledger", "a") as file:
            print(arguments[-1], file=file)
        return function(*arguments)

    return noted


def run(function, items, through=arraynode.map, **options):
    """The results, and the items that ran."""
    write(ledger="")
    results = list(through(noting(function), items, **{"dir": "run", "parallelism": 1, **options}))
    return results, Path("ledger").read_text().splitlines()


def on_a_pool(function, items, **options):
    with arraynode.Pool(**options) as pool:
        return list(pool.map(function, items))


def read(name):
    return Path(name).read_text()


@pytest.mark.parametrize("through", [arraynode.map, arraynode.imap, on_a_pool])
def test_an_input_counts_only_for_its_item(through, executor, capsys):
    write(a="1", b="2", c="3")
    run(read, "abc", through, executor=executor)
    write(a="new")
    assert run(read, "abc", through, executor=executor) == (["new", "2", "3"], ["a"])
    assert capsys.readouterr().err == "arraynode: run: kept 2 results; 1 input changed: a\n"


def test_the_joblib_backend_follows_an_input():
    joblib = pytest.importorskip("joblib")
    pytest.importorskip("arraynode.joblib")

    def through(function, items, **_):
        with joblib.parallel_config(backend="arraynode", dir="run"):
            return joblib.Parallel(2)(map(joblib.delayed(function), items))

    write(a="1", b="2", c="3")
    run(read, "abc", through)
    write(a="new")
    assert run(read, "abc", through) == (["new", "2", "3"], ["a"])


def test_a_path_inside_an_item_counts_though_only_a_program_reads_it():
    def cat(item):
        return subprocess.check_output(["cat", item["files"][0]], text=True)

    write(a="1", b="2")
    run(cat, items := [{"files": [Path("a")]}, {"files": ["b"]}])
    write(b="new")
    assert run(cat, items) == (["1", "new"], [str(items[1])])


def test_quick_calls_keep_their_sources():
    def size(item):
        return os.path.getsize(item) if item == "a" else os.getenv("WORD") if item == "5000" else 0

    write(a="1")
    for items in (list(map(str, range(6000))), [*map(str, range(3000)), "a"]):
        arraynode.map(size, items, dir="run", parallelism=1)
    write(a="123")
    assert arraynode.map(size, items, dir="run")[-1] == 3
    assert arraynode.map(size, ["5000"], dir="run", env={"WORD": "w"}) == ["w"]


def test_an_opened_file_counts_for_that_call_and_later_ones(executor, capsys):
    def work(x):
        return read("settings") if x == 2 else x

    write(settings="old")
    run(work, [1, 2, 3], executor=executor)
    write(settings="new")
    assert run(work, [1, 2, 3], executor=executor) == ([1, "new", 3], ["2", "3"])
    assert capsys.readouterr().err == "arraynode: run: kept 1 result; settings changed\n"


def test_a_file_that_setup_did_not_find_counts(executor):
    def setup():
        try:
            return read("settings")
        except FileNotFoundError:
            return "default"

    options = {"setup": setup, "executor": executor}
    run(lambda word, _: word, [1], **options)
    assert run(lambda word, _: word, [1], **options) == (["default"], [])
    write(settings="given")
    assert run(lambda word, _: word, [1], **options) == (["given"], ["1"])


def test_calls_that_overlap_each_keep_their_own_input():
    write(a="1", b="2", c="3")
    run(read, "abc", concurrency=3)
    write(b="new")
    assert run(read, "abc", concurrency=3) == (["1", "new", "3"], ["b"])


def test_an_executors_jobs_report_what_they_see():
    def work(name):
        return read(name) + read("settings") + os.environ["WORD"]

    write(a="1", b="2", settings="s")
    with LocalExecutor(processes=1, env={"WORD": "w"}) as executor:
        run(work, "ab", executor=executor)
        write(b="3")
        assert run(work, "ab", executor=executor) == (["1sw", "3sw"], ["b"])
        write(settings="t")
        assert run(work, "ab", executor=executor)[0] == ["1tw", "3tw"]


def test_only_variables_that_the_code_names_count_and_no_value_is_stored(executor, monkeypatch):
    def work(_):
        return len(os.getenv("MODEL")), bool({**os.environ}), bool(os.environ["API_TOKEN"])

    for name in ("MODEL", "OTHER", "API_TOKEN"):
        monkeypatch.setenv(name, "a-first-value")
    run(work, [1], executor=executor)
    assert b"a-first-value" not in Path("run/data/1.calls").read_bytes()
    for name, ran in (("OTHER", []), ("API_TOKEN", []), ("MODEL", ["1"])):
        monkeypatch.setenv(name, "second")
        assert run(work, [1], executor=executor)[1] == ran


def test_an_input_that_its_call_edited_or_removed_is_compared_with_what_was_left(executor):
    def work(name):
        text = read(name)
        os.remove(name) if name == "b" else Path(name).write_text(text * 2)
        return text

    write(a="1", b="2")
    run(work, "ab", executor=executor)
    assert run(work, "ab", executor=executor) == (["1", "2"], [])
    write(a="3", b="4")
    assert run(work, "ab", executor=executor) == (["3", "4"], ["a", "b"])


def test_an_input_that_someone_else_edits_during_its_call_is_stale():
    def work(name):
        text = read(name)
        os.truncate(name, 1)  # The watcher does not take this for a write of the call.
        return text

    write(a="12")
    assert [run(work, "a")[0] for _ in range(2)] == [["12"], ["1"]]


def test_logs_outputs_temporary_files_and_credentials_are_no_sources(executor):
    def work(item):
        log, output = item
        with open(log, "a") as file:
            print(len(read("ledger") + read("/proc/self/stat") + read("api.token")), file=file)
        output.write_text("made")
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(f"echo 1 > {folder}/x; echo 2 > scratch", shell=True)
            text = read(f"{folder}/x") + read("scratch")
        os.remove("scratch")
        return text

    write(log="", **{"api.token": "old"})
    run(work, items := [("log", Path("x")), ("log", Path("y"))], executor=executor)
    write(x="edited", **{"api.token": "new"})
    assert run(work, items, executor=executor) == (["1\n2\n"] * 2, [])


def test_a_moved_and_touched_project_keeps_its_results_and_is_read_only_once(tmp_path, monkeypatch):
    def work(name):
        return read(name) + read(os.path.abspath("settings"))

    write(a="1", settings="s")
    run(work, "a")
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "moved", copy_function=shutil.copy))
    shutil.rmtree(tmp_path / "project")
    assert run(work, "a") == (["1s"], [])
    monkeypatch.setattr("copilot.sources.observer.content_of", lambda _: pytest.fail("a file was read"))
    assert run(work, "a") == (["1s"], [])


def test_depends_on_adds_a_folder(executor):
    def count(_):
        return len(os.listdir("data"))

    os.mkdir("data")
    run(count, [1], executor=executor)
    options = {"depends_on": [Path("data")], "executor": executor}
    assert [run(count, [1], **options) for _ in range(2)] == [([0], ["1"]), ([0], [])]
    Path("data/new").touch()
    assert run(count, [1], **options) == ([1], ["1"])
    with pytest.raises(ValueError, match="depends_on must be a list of paths"):
        run(count, [1], depends_on="data")


def test_reuse_always_keeps_a_stale_result_and_an_undone_edit_finds_the_old_one(capsys):
    write(a="1")
    run(read, "a")
    write(a="2")
    assert run(read, "a", reuse="always") == (["1"], [])
    assert "kept 1 result, 1 of them stale; 1 input changed: a" in capsys.readouterr().err
    assert run(read, "a") == (["2"], ["a"])
    write(a="1")
    assert run(read, "a") == (["1"], [])


def test_an_open_pool_sees_an_edit_between_two_calls():
    def work(x):
        return read("settings")

    write(settings="old")
    on_a_pool(work, [1, 2], dir="run")
    with arraynode.Pool(1, dir="run") as pool:
        assert pool.submit(work, 1).result() == "old"
        write(settings="new")
        assert pool.submit(work, 2).result() == "new"


def test_an_inline_pool_sees_a_variable_that_is_set_between_two_calls(monkeypatch):
    def work(_):
        return os.environ["MODEL"]

    monkeypatch.setenv("MODEL", "small")
    with arraynode.Pool(executor="inline", dir="run") as pool:
        pool.submit(work, 1)
        monkeypatch.setenv("MODEL", "large")
        assert pool.submit(work, 2).result() == "large"
    monkeypatch.setenv("MODEL", "small")
    assert on_a_pool(work, [1, 2], executor="inline", dir="run") == ["small", "small"]


def test_a_file_that_a_module_reads_as_a_worker_imports_it_counts(monkeypatch):
    def work(_):
        import late_settings

        return late_settings.WORD

    write(settings="old", **{"late_settings.py": (source := "WORD = open('settings').read()")})
    monkeypatch.syspath_prepend(os.getcwd())
    run(work, [1])
    write(**{"late_settings.py": f"# A comment.\n{source}"})
    assert run(work, [1]) == (["old"], [])
    write(settings="new")
    assert run(work, [1]) == (["new"], ["1"])


@pytest.mark.parametrize("kind", [Kind.SOURCES, Kind.MADE_FROM])
@pytest.mark.parametrize("is_lost", [False, True])
def test_a_damaged_record_of_sources_runs_its_item_again(kind, is_lost):
    write(settings="s")
    run(lambda _: read("settings"), [1])
    with open("run/data/1.calls", "r+b") as file:
        messages = [each for _, block in read_blocks(file) for each in decode(block)[0]]
        file.truncate(file.seek(0))
        damaged = [each._replace(body=b"[{") if each.kind == kind else each for each in messages]
        append_block(file, [each for each in damaged if not (is_lost and each.kind == kind)])
    assert run(lambda _: read("settings"), [1]) == (["s"], ["1"])


def test_a_folder_keeps_few_journals_and_a_long_run_outlasts_short_trials():
    run(abs, range(20), executor="inline")
    for first in range(100, 106):
        run(abs, [first], executor="inline")
    assert len(os.listdir("run/data")) == 4
    assert run(abs, [*range(20), 102, 103], executor="inline")[1] == ["102"]


def test_results_of_the_first_journals_are_used_and_cannot_be_checked(capsys):
    shutil.copytree(SAMPLES / "v2", "run")
    assert arraynode.map(abs, [-2.5, 7], dir="run", reuse="always") == [2.5, 7]
    assert "2 results of an earlier release cannot be checked" in capsys.readouterr().err


def test_the_sample_with_sources_is_checked(capsys):
    shutil.copytree(SAMPLES / "v2-with-sources", ".", dirs_exist_ok=True)
    journal = CallJournal("run/data/1.calls")
    assert list(json.loads(journal.made_from(1).shown)) == ["file:b.txt"]
    journal.close()
    write(**{"b.txt": "four"})
    options = {"dir": "run", "depends_on": ["settings.txt"], "reuse": "always"}
    assert arraynode.map(os.path.getsize, ["a.txt", "b.txt"], **options) == [1, 2]
    said = capsys.readouterr().err
    assert ("1 input changed: b.txt" in said, "settings.txt" in said) == (True, False)


def test_the_sample_with_usage_and_a_discarded_result_reads():
    journal = CallJournal(str(SAMPLES / "v2-usage-and-discard.calls"))
    assert json.loads(journal.used_by(journal.result(0)).body) == [0.0001, 22155264]
    assert (journal.size, journal.discarded, journal.result(1)) == (2, {1}, None)
    journal.close()


SCRIPT = """
import sys, arraynode, scorer, unused
def work(x):
    open("ledger", "a").write("ran ")
    return scorer.VERSION
print(arraynode.map(work, [1], dir="run", executor=sys.argv[1]))
"""


def test_only_the_packages_that_a_function_reaches_count(executor, tmp_path):
    site = tmp_path / "lib/python{}.{}/site-packages".format(*sys.version_info)

    def install(name, version, text=""):
        for old in site.glob(f"{name}_dist-*"):
            shutil.rmtree(old)
        (info := site / f"{name}_dist-{version}.dist-info").mkdir(parents=True)
        (site / f"{name}.py").write_text(f"VERSION = {version}\n{text}")
        needs = "Requires-Dist: helper-dist>=1\n" * bool(text)
        (info / "METADATA").write_text(f"Name: {name}-dist\nVersion: {version}\n{needs}")
        (info / "RECORD").write_text(f"{name}.py,,\n")

    def runs():
        write(ledger="", **{"job.py": SCRIPT})
        path = os.pathsep.join([str(site), str(Path(arraynode.__file__).parents[1])])
        env = os.environ | {"PYTHONUSERBASE": str(tmp_path), "PYTHONPATH": path}
        subprocess.run([sys.executable, "-B", "job.py", executor], env=env, check=True)
        return bool(read("ledger"))

    install("scorer", 1, "import helper")
    install("helper", 1)
    install("unused", 1)
    assert runs()
    install("unused", 2)
    assert not runs()
    install("helper", 2)
    assert runs()


@pytest.mark.parametrize(("seed", "executor"), [(1, "local"), (2, "inline"), (3, "inline")])
def test_after_any_edits_results_are_a_loops_and_only_stale_items_run(seed, executor, monkeypatch):
    def function(factor):
        return lambda name: (read(name) + read("settings") + os.environ["MODEL"]) * factor

    rng, names, factor, earlier = random.Random(seed), list("abcdef"), 1, []
    items, ever = names[:4], set()
    write(**dict.fromkeys([*names, "settings"], "0"))
    monkeypatch.setenv("MODEL", "0")
    for _ in range(8 if executor == "local" else 25):
        results, ran = run(function(factor), items, executor=executor, parallelism=2)
        assert results == list(map(function(factor), items))
        # A result spells out all that it was made from.
        made = set(zip(items, results, strict=True))
        assert {name for name, _ in made - ever} <= set(ran)
        assert set(ran) <= {name for name, _ in made.difference(*earlier[-2:])}
        earlier.append(made)
        ever |= made
        for edit in rng.sample(["input", "input", "touch", "settings", "variable", "code", "items"], 2):
            value = rng.choice("012")
            if edit in ("input", "settings"):
                write(**{rng.choice(names) if edit == "input" else edit: value})
            elif edit == "touch":
                Path(rng.choice([*names, "settings"])).touch()
            elif edit == "variable":
                monkeypatch.setenv("MODEL", value)
            elif edit == "code":
                factor = rng.choice([1, 2])
            else:
                items = rng.sample(names, rng.randint(1, 6))
