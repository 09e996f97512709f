"""Whatever happens to a file of a finished run, its results are the same or an error names the damage."""

import random
import re
import shutil
from pathlib import Path

import pytest

from arraynode import LostResult, Run
from tests.cli.shell import sh

# Item 0 prints nothing, item 1 a little, which the journal holds, and items 2 and 3 enough for a file.
PRINTS = "--range 4", "seq $(({{index}} * {{index}} * 1500))"
WRITES = (
    "--range 2 --output n:int --output f:file --output d:dir",
    "cd $ARRAYNODE_OUTPUTS; echo 4{{index}} | tee n f d/a; mkdir d/empty",
)
KINDS = pytest.mark.parametrize("kind", [PRINTS, WRITES], ids=["stdout", "outputs"])


def run(cli, kind, flags="", code=0, folder="run"):
    return cli(f"run --dir {folder} {kind[0]} {flags}", *sh(kind[1]), code=code)


def flipped(data, at, bit=0):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def flip(path):
    path.write_bytes(flipped(path.read_bytes(), 0))


def damages(path, chance):
    """Each is the file's new content, or None for no file."""
    data = path.read_bytes()
    yield from (None, b"", data[: len(data) // 2], data[:-1], data + b"7\n")
    # Most of a database is padding.
    used = [at for at, byte in enumerate(data) if byte]
    for at in chance.sample(used, min(len(used), 30 if data.startswith(b"SQLite") else 6)):
        yield flipped(data, at, chance.randrange(8))
    other = Path(re.sub(r"/data/(\d)/", lambda item: f"/data/{int(item[1]) ^ 1}/", str(path)))
    if other != path and other.exists():
        yield other.read_bytes()


def contents(value):
    if isinstance(value, str) and value.startswith("/") and (path := Path(value)).exists():
        return path.read_bytes() if path.is_file() else {p.name: contents(str(p)) for p in path.iterdir()}
    return value


def results(folder):
    return [
        (each.to_dict(), [contents(value) for value in each.outputs.values()])
        for each in Run.open(folder).results()
    ]


@KINDS
def test_any_damage_to_any_file_leaves_the_results_or_is_named(cli, kind):
    run(cli, kind)
    folder, chance, named = cli.cwd / "run", random.Random(1), set()
    files = {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}
    expected = results(folder)
    for path, sound in files.items():
        for content in list(damages(path, chance)):
            path.unlink() if content is None else path.write_bytes(content)
            try:
                assert results(folder) == expected, (path, content)
            except (ValueError, OSError) as error:
                said = str(error)
                assert path.name in said or re.search(r"item (\d|table)", said), (path, said)
                named.add(path.name)
            path.write_bytes(sound)
    holders = {"journal.sqlite", "stdout.log"} if kind is PRINTS else {"outputs.json", "f", "a"}
    assert named >= {"run.db", "items.json", "items.rows", *holders}


def test_a_plan_that_lost_its_outputs_does_not_give_stdout_in_their_place(cli):
    run(cli, WRITES)
    store = cli.cwd / "run/run.db"
    store.write_bytes(store.read_bytes().replace(b'"outputs"', b'"outputz"'))
    assert "run.db is damaged" in cli.refused("results run")


@pytest.mark.parametrize("damage", [Path.unlink, flip])
def test_each_reader_names_a_lost_stdout_and_a_retry_mends_it(cli, damage):
    printed, before = run(cli, PRINTS).stdout, cli.results()
    damage(cli.cwd / "run/data/2/0/stdout.log")
    formats = [f"results run {flags}" for flags in ("", "--format csv", "--field stdout")]
    for reader in (*formats, "logs run 2", "resume run"):
        said = cli(reader, code=2).stderr
        assert re.search(r"item 2 .*data/2/0/stdout.log.*`retry --only 2`", said), said
    with pytest.raises(LostResult, match="item 2"):
        list(Run.open(cli.cwd / "run").outputs("stdout"))
    assert "item 1 succeeded" in cli.refused("retry run --only 1-2")
    assert cli("retry run --only 2").stdout == printed
    assert [each["outputs"] for each in cli.results()] == [each["outputs"] for each in before]
    assert [each["attempts"] for each in cli.results()] == [1, 1, 2, 1]


def test_lost_results_can_be_mended_one_at_a_time(cli):
    printed = run(cli, PRINTS).stdout
    for index in (2, 3):
        shutil.rmtree(cli.cwd / f"run/data/{index}")
    assert "--only 2" in cli("retry run --only 3", code=2).stderr
    assert cli("retry run --only 2").stdout == printed


def test_a_lost_journal_is_mended_by_running_its_items_again(cli):
    printed = run(cli, PRINTS).stdout
    for path in cli.cwd.glob("run/data/journal.sqlite*"):
        path.unlink()
    assert cli("retry run --only 0-3").stdout == printed


def test_a_stdout_too_large_to_show_is_checked_by_size(cli):
    run(cli, ("--range 1", "head -c 4200000 /dev/zero"))
    assert "omitted" in cli.results()[0]["outputs"]
    (cli.cwd / "run/data/0/0/stdout.log").write_bytes(b"\0" * 4199999)
    assert "has 4,199,999 bytes, not 4,200,000" in cli.refused("results run")


def test_a_large_altered_file_is_found_by_those_who_read_it(cli):
    kind = "--range 1 --output f:file", "head -c 2000000 /dev/zero > {{outputs.f}}"
    run(cli, kind, "--publish f=out/{{index}}")
    (cli.cwd / "out/0").unlink()
    flip(cli.cwd / "run/data/0/0/outputs/f")
    assert "outputs/f was altered" in cli("resume run", code=2).stderr
    assert list((cli.cwd / "out").iterdir()) == []
    cli("retry run --only 0")
    assert (cli.cwd / "out/0").read_bytes() == bytes(2000000)


def test_a_file_added_to_a_dir_is_damage_and_one_beside_it_is_not(cli):
    run(cli, WRITES)
    (cli.cwd / "run/data/0/0/outputs/f.index").touch()
    assert len(cli.results()) == 2
    (cli.cwd / "run/data/0/0/outputs/d/b").touch()
    assert "outputs/d/b was added" in cli.refused("results run")


def test_a_chained_map_does_not_take_an_altered_file(cli):
    run(cli, WRITES)
    flip(cli.cwd / "run/data/0/0/outputs/f")
    done = cli("run --dir next --items-from run", "cat", "{{f}}", code=1)
    assert ("50" in done.stdout, "outputs/f was altered" in done.stderr) == (False, True)


@pytest.mark.parametrize(("kind", "name"), [(PRINTS, "2/0/stdout.log"), (WRITES, "1/0/outputs/d/a")])
def test_a_cache_hit_is_checked_as_any_result_is(cli, kind, name):
    run(cli, kind, "--cache cache", folder="first")
    run(cli, kind, "--cache cache")
    flip(cli.cwd / "run/data" / name)
    assert f"{name} was altered" in cli("results run", code=2).stderr
    cli(f"retry run --only {name[0]}")
    assert results(cli.cwd / "run")[int(name[0])][1] == results(cli.cwd / "first")[int(name[0])][1]
