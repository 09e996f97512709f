import json
import random
import shutil
import subprocess
import sys
import threading
from itertools import count, islice
from pathlib import Path

import pytest

import arraynode
from arraynode.functions import fingerprint_v1, folder_v1
from arraynode.hosting.stores import lock

SAMPLES = Path(__file__).parents[1] / "samples/python-map"
BAD_OPERAND = "raised TypeError: bad operand type for abs(): 'str'"


class Ledger:
    """Makes functions that note each call in a file. Only their `factor` is code."""

    def __init__(self, folder):
        self.path, self.dir = folder / "ledger", folder / "kept"
        self.path.touch()

    def function(self, factor=2):
        path = str(self.path)

        def multiply(x):
            with open(path, "a") as file:
                print(x, file=file)
            return x * factor

        return multiply

    def map(self, items, factor=2, **options):
        """The results, and the items that ran."""
        self.path.write_text("")
        results = arraynode.map(self.function(factor), items, dir=self.dir, parallelism=1, **options)
        return results, list(map(int, self.path.read_text().split()))


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path)


def command(*words):
    return subprocess.run(
        [sys.executable, "-m", "arraynode", *map(str, words)], capture_output=True, text=True
    )


def test_only_what_failed_runs_again(tmp_path):
    paths, options = [tmp_path / "a", tmp_path / "b"], {"dir": tmp_path / "kept"}
    paths[0].write_text("first")
    with pytest.raises(FileNotFoundError):
        arraynode.map(Path.read_text, paths, parallelism=1, **options)
    paths[1].write_text("second")
    assert arraynode.map(Path.read_text, paths, **options) == ["first", "second"]
    assert [result.attempts for result in arraynode.Run.open(options["dir"]).results()] == [1, 2]


def test_other_items_run_only_what_is_new(ledger, capsys):
    assert ledger.map([1, 2]) == ([2, 4], [1, 2])
    assert ledger.map([1, 2]) == ([2, 4], [])
    assert ledger.map([3, 2]) == ([6, 4], [3])
    assert ledger.map([4, 3, 2, 1]) == ([8, 6, 4, 2], [4])
    assert list(islice(arraynode.imap(ledger.function(), [1, 5], dir=ledger.dir), 2)) == [2, 10]
    assert ledger.path.read_text().split() == ["4", "5"]
    said = [line.rpartition(": ")[2] for line in capsys.readouterr().err.splitlines()]
    assert said == [f"kept {each}; 1 item is new" for each in ("1 result", "3 results", "1 result")]
    assert len(list(ledger.dir.glob("data/*"))) == 2


def test_equal_items_each_keep_their_own_result(tmp_path):
    def draw(_):
        import random

        return random.random()

    first = arraynode.map(draw, ["a", "a", "b"], dir=tmp_path)
    second = arraynode.map(draw, ["b", "a", "a", "a"], dir=tmp_path)
    assert second[:3] == [first[2], first[0], first[1]]
    assert len(set(second)) == 4


def test_items_that_only_look_alike_are_not_confused(tmp_path):
    arraynode.map(repr, [1, 2], dir=tmp_path)
    items = [1.0, True, "1", b"1", (1,), [1], "#", 2**70, None, 1]
    assert arraynode.map(repr, items, dir=tmp_path) == list(map(repr, items))


def test_an_edit_is_named_and_reuse_always_keeps_results_only_while_it_is_given(ledger, capsys):
    ledger.map([1, 2])
    assert ledger.map([1, 2, 3], factor=10, reuse="always") == ([2, 4, 30], [3])
    assert "kept 2 results, 2 of them stale; the function changed" in capsys.readouterr().err
    assert ledger.map([1, 2, 3], factor=10) == ([10, 20, 30], [1, 2])
    assert "kept 1 result; the code or the random numbers changed" in capsys.readouterr().err
    assert ledger.map([1], factor=5) == ([5], [1])
    [line] = capsys.readouterr().err.splitlines()
    assert "the function changed" in line
    assert ledger.map([1, 2], factor=10) == ([10, 20], [])


def test_whatever_is_damaged_runs_again_and_is_never_wrong(ledger):
    ledger.map(range(3))
    whole = {path: path.read_bytes() for path in [ledger.dir / "run.db", *ledger.dir.glob("data/*")]}
    for path, data in whole.items():
        altered = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
        for damaged in (None, b"", data[: len(data) // 2], altered):
            shutil.rmtree(ledger.dir / "data")
            (ledger.dir / "data").mkdir()
            for each in whole:
                each.write_bytes(whole[each])
            path.unlink() if damaged is None else path.write_bytes(damaged)
            results, ran = ledger.map(range(3))
            assert results == [0, 2, 4]
            assert bool(ran) == (path.suffix == ".calls")


def test_the_commands_show_the_latest_map_and_never_unpickle(tmp_path):
    folder, sprung = tmp_path / "kept", tmp_path / "sprung"

    class Trap:
        def __reduce__(self):
            return Path.touch, (sprung,)

        def __repr__(self):
            return "<a trap>"

    def work(x):
        print("working on", x)
        subprocess.run(["echo", f"child of {x}"])
        return [{"n": 1}, Trap()][x]

    arraynode.map(abs, [5], dir=folder)
    arraynode.map(work, range(3), dir=folder, errors="return")
    sprung.unlink()
    rows = list(map(json.loads, command("results", folder).stdout.splitlines()))
    assert [row["inputs"] for row in rows] == [{"item": 0}, {"item": 1}, {"item": 2}]
    assert [row["outputs"] for row in rows] == [{"result": {"n": 1}}, {"result": {"repr": "<a trap>"}}, None]
    assert "list index out of range" in rows[2]["error"]
    assert "raised IndexError: item 2" in command("status", folder).stdout
    logs = command("logs", folder, 2)
    assert logs.stdout == "working on 2\nchild of 2\n"
    assert "Trap()][x]" in logs.stderr
    assert "IndexError" in command("report", folder, "-o", "-").stdout
    for verb in ("resume", "retry"):
        refusal = command(verb, folder)
        assert (refusal.returncode, "repeat its arraynode.map" in refusal.stderr) == (2, True)
    results = list(arraynode.Run.open(folder).results())
    assert not sprung.exists()
    results[1].outputs.load()
    assert sprung.exists()


def test_a_live_map_can_be_followed_and_aborted(tmp_path):
    def work(x):
        if x == 2:
            threading.Event().wait()
        return -x

    results = arraynode.imap(work, count(), dir=tmp_path, parallelism=1)
    assert [next(results), next(results)] == [0, -1]
    run, followed = arraynode.Run.open(tmp_path), []
    reader = threading.Thread(target=lambda: [followed.extend(islice(run.follow(), 2)), run.abort("enough")])
    reader.start()
    with pytest.raises(RuntimeError, match="aborted: enough"):
        next(results)
    reader.join()
    assert [result.outputs for result in followed] == [{"result": 0}, {"result": -1}]


def test_the_sample_of_version_1_resumes_once_and_says_so(tmp_path, capsys):
    folder = shutil.copytree(SAMPLES / "v1", tmp_path / "kept")
    with pytest.raises(ValueError, match=r"arraynode\.map"):
        arraynode.Run.open(folder)
    name = fingerprint_v1.fingerprint(str.upper, list("xyz")) + folder_v1.SUFFIX
    (folder / "sample.results").rename(folder / name)
    assert arraynode.map(str.upper, "xyz", dir=folder) == ["a", "Y", "c"]
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith("kept 2 results; 2 results of an earlier release cannot be checked")
    assert arraynode.map(str.upper, "xyz", dir=folder) == ["a", "Y", "c"]
    assert "kept 3 results; 2 results of an earlier release" in capsys.readouterr().err


def test_a_torn_or_damaged_record_of_version_1_is_missing(tmp_path):
    whole, path = (SAMPLES / "v1/sample.results").read_bytes(), tmp_path / "results"
    for damaged in (whole[:-1], whole[:-20], whole[:-4] + b"z" + whole[-3:]):
        path.write_bytes(damaged)
        assert [index for index, _ in folder_v1.read_results(path)] == [2]


def test_the_sample_of_version_2_opens_and_resumes(tmp_path):
    folder = shutil.copytree(SAMPLES / "v2", tmp_path / "kept")
    results = list(arraynode.Run.open(folder).results())
    assert [result.outputs and result.outputs.load() for result in results[:-2]] == list(range(40))
    assert (results[-2].outputs, results[-1].error) == ({"result": 2.5}, BAD_OPERAND)
    assert arraynode.map(str, [-2.5, 7], dir=folder, reuse="always") == [2.5, 7]


@pytest.mark.parametrize(("marker", "message"), [('{"version": 3}', "version 3.* upgrade"), ("{", "damaged")])
def test_an_unreadable_folder_is_refused(tmp_path, marker, message):
    (tmp_path / "python-map.json").write_text(marker)
    with pytest.raises(ValueError, match=message):
        arraynode.map(abs, [1], dir=tmp_path)


def test_a_folder_that_is_busy_or_anothers_is_refused(ledger):
    with lock.locked(ledger.dir.parent), pytest.raises(ValueError, match="in use"):
        arraynode.map(abs, [1], dir=ledger.dir.parent)
    with pytest.raises(ValueError, match="holds other files"):
        arraynode.map(abs, [1], dir=ledger.dir.parent)


def test_reuse_always_on_a_few_items_does_not_lose_the_rest(ledger):
    ledger.map([1, 2, 3])
    assert ledger.map([1], factor=10, reuse="always") == ([2], [])
    assert ledger.map([1, 2, 3], factor=10, reuse="always") == ([2, 4, 6], [])


def test_an_item_that_drew_random_numbers_is_kept_only_in_its_place(tmp_path):
    def draws(items, **options):
        rng = random.Random(0)
        return arraynode.map(lambda _: rng.random(), items, **options), rng.random()

    assert draws("ab", dir=tmp_path) == draws("ab", dir=tmp_path) == draws("ab")
    assert draws("cab", dir=tmp_path) == draws("cab")


def test_inline_calls_that_drew_are_made_again_so_that_a_resumed_map_repeats_no_number(tmp_path):
    def draws(count):
        rng = random.Random(7)
        return arraynode.map(lambda _: rng.random(), range(count), executor="inline", dir=tmp_path / "run")

    draws(2)
    loop = random.Random(7)
    assert draws(4) == [loop.random() for _ in range(4)]
