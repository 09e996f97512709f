"""`ls`, and an `rm` that removes only what the run wrote."""

import re
import shutil
from pathlib import Path

import pytest

import arraynode
from copilot import storage
from copilot.storage.remote import names_below
from tests.cli.shell import WAIT, sh, snapshot

SAMPLES = Path(__file__).parents[1] / "samples"
WRITES_MUCH = (
    "seq 9000; echo {{item}} > {{outputs.f}}; mkdir -p {{outputs.d}}/sub; touch {{outputs.d}}/sub/x; "
    "touch $ARRAYNODE_CHECKPOINT/c; test {{index}} = 0"
)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def test_ls_gives_each_run_one_line(cli):
    assert cli("ls").stderr == "no runs in .\n"
    cli("run --range 2", *sh("true\nexit {{item}} # \x1b[2J"), code=1)
    cli("run --dir broken --range 1 -- true")
    (cli.cwd / "broken/run.db").write_text("cut")
    arraynode.map(abs, [1], dir=cli.cwd / "calls")
    (cli.cwd / "other").mkdir()
    cli.start("run --dir going --range 1", *sh(WAIT))
    cli.started(0)
    broken, calls, going, unnamed = (re.split("  +", line) for line in cli("ls").stdout.splitlines())
    assert "broken/run.db is damaged" in broken[1]
    assert calls[:3] + calls[4:] == ["calls", "succeeded: 1 item, 1 succeeded", "-", "abs()"]
    assert (going[0], going[2]) == ("going", "live")
    assert unnamed[1] == "failed: 2 items, 1 succeeded, 1 failed"
    assert re.fullmatch(r"\d+[sm]", unnamed[3])
    assert unnamed[4] == r"sh -c 'true exit {{item}} # \x1b[2J'"
    assert "No such file" in cli.refused("ls nowhere")


@pytest.mark.parametrize("items", ["--range 2", "--items - --stream --output-prefix run/a/b"])
def test_rm_leaves_nothing_of_a_run_but_the_cache(cli, items):
    flags = f"run --dir run {items} --output f:file --output d:dir --cache cache"
    cli(flags, *sh(WRITES_MUCH), input="a\nb\n", code=1)
    cached = snapshot(cli.cwd / "cache")
    assert cli("rm run").stderr == ""
    assert not (cli.cwd / "run").exists()
    assert snapshot(cli.cwd / "cache") == cached


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("run-folder/v1*")), ids=lambda path: path.name)
def test_rm_knows_a_release_s_files(cli, sample):
    shutil.copytree(sample, cli.cwd / "old")
    (store,) = (cli.cwd / "old").rglob("run.db")
    cli("rm", str(store.parent))
    assert not store.parent.exists()


def test_rm_keeps_the_users_files_and_other_maps_and_follows_no_link(cli):
    flags = "run --dir run --range 2 --output f:file --output d:dir --publish f=run/out/{{index}}"
    cli(flags, *sh("echo {{item}} | tee {{outputs.d}}/x > {{outputs.f}}"))
    cli("run --dir nested --range 1 --output-prefix run/data/inputs -- true")
    run = cli.cwd / "run"
    mine = {"notes", "work/notes", "data/items.csv", "data/0/0/plot.png", "data/2024/1/stdout.log"}
    mine |= {"data/0/0/outputs/mine", "data/items/mine", "data/0/0/outputs/f.bak", "data/0/0/outputs/d/mine"}
    for name in mine:
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).touch()
    (run / "data/1").rename(cli.cwd / "moved")
    (run / "data/1").symlink_to(cli.cwd / "moved")
    moved, nested = snapshot(cli.cwd / "moved"), files_in(run / "data/inputs")
    assert "run stays, with files that are not the run's" in cli("rm run --data").stderr
    assert files_in(run) == mine | {"out/0", "out/1"} | {f"data/inputs/{name}" for name in nested}
    assert snapshot(cli.cwd / "moved") == moved
    assert cli.results("nested")[0]["phase"] == "succeeded"


@pytest.mark.parametrize("is_linked", [False, True])
def test_data_elsewhere_goes_only_with_the_flag(cli, is_linked):
    cli(f"run --dir run --range 1 {'' if is_linked else '--output-prefix far'} -- true")
    if is_linked:
        (cli.cwd / "run/data").rename(cli.cwd / "far")
        (cli.cwd / "run/data").symlink_to(cli.cwd / "far")
    shutil.copytree(cli.cwd / "run", cli.cwd / "copy", symlinks=True)
    before = snapshot(cli.cwd / "far")
    assert "its data stays in" in cli("rm copy").stderr
    assert snapshot(cli.cwd / "far") == before
    cli("rm run --data")
    assert not (cli.cwd / "far").exists()


def test_rm_refuses_what_is_live_or_not_its_own(cli):
    cli("run --dir first --range 1 --output-prefix far -- true")
    shutil.rmtree(cli.cwd / "far")
    cli("run --dir second --range 1 --output-prefix far -- true")
    (cli.cwd / "link").symlink_to("second")
    (cli.cwd / "foreign").mkdir()
    (cli.cwd / "foreign/run.db").write_text("not ours")
    before = snapshot(cli.cwd)
    assert "another run's results" in cli.refused("rm first --data")
    assert "is a link" in cli.refused("rm link")
    assert "is a prefix" in cli.refused("rm far")
    assert "damaged" in cli.refused("rm foreign")
    assert snapshot(cli.cwd) == before
    runner = cli.start("run --dir run --range 1", *sh(WAIT))
    cli.started(0)
    assert "in use" in cli.refused("rm run")
    cli.go()
    assert runner.wait() == 0


@pytest.mark.parametrize("as_commands", [False, True])
def test_rm_removes_the_folder_of_a_function(cli, as_commands):
    with arraynode.LocalExecutor() as executor:
        arraynode.map(abs, [1], dir=cli.cwd / "run", executor=executor if as_commands else "local")
    assert cli("rm run").stderr == ""
    assert not (cli.cwd / "run").exists()


def test_a_bucket_loses_only_the_run_s_keys(cli):
    prefix = f"memory://{cli.cwd.name}/run"
    flags = f"run --dir run --range 2 --output f:file --output d:dir --output-prefix {prefix}"
    cli(flags, *sh(WRITES_MUCH), code=1)
    cli(f"run --dir nested --range 1 --output-prefix {prefix}/inputs -- true")
    mine = {"0/mine", "0/0/outputs/f.bak", "9/0/stdout.log"}
    kept = mine | {f"inputs/{name}" for name in names_below(f"{prefix}/inputs")}
    for url in (*(f"{prefix}/{name}" for name in mine), f"{prefix}2/items.json"):
        storage.write_bytes(url, b"mine")
    cli("rm run --data")
    assert set(names_below(prefix)) == kept
    assert storage.exists(f"{prefix}2/items.json")
