"""`--publish`."""

import os

import pytest

from tests.cli.shell import WAIT, sh, snapshot
from tests.waiting import until

OUTPUTS = "--output f:file --output d:dir --output n:int"
NAMES = "--publish f=out/{{x}}.txt --publish d=out/{{x}} --publish n=out/n/{{index}}"
WRITE = "echo {{x}} | tee {{outputs.f}} > {{outputs.d}}/in; echo 4{{index}} > {{outputs.n}}"
PUBLISHED = {"a.txt": "a\n", "b.txt": "b\n", "a/in": "a\n", "b/in": "b\n", "n/0": "40", "n/1": "41"}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("prefix", ["", "--output-prefix memory://bucket/run"])
def test_files_folders_and_values_get_their_names_in_place_of_older_ones(cli, prefix):
    (cli.cwd / "out/a").mkdir(parents=True)
    (cli.cwd / "out/a.txt").write_text("old")
    cli(f"run --product x=a,b {OUTPUTS} {NAMES} {prefix}", *sh(WRITE))
    assert contents(cli.cwd / "out") == PUBLISHED
    assert sorted(os.listdir(cli.cwd / "out")) == ["a", "a.txt", "b", "b.txt", "n"]


def test_hits_in_a_cache_are_published(cli):
    flags, script = f"run --product x=a,b {OUTPUTS} --cache cache", sh(f"{WRITE}; echo >> ran")
    cli(flags, *script)
    cli(f"{flags} {NAMES}", *script)
    assert (contents(cli.cwd / "out"), (cli.cwd / "ran").read_text()) == (PUBLISHED, "\n\n")


def test_names_appear_as_items_succeed_and_a_resume_from_elsewhere_completes_them(cli):
    script = sh(f"echo {{{{item}}}}; case {{{{item}}}} in 0) {WAIT};; 2) exit 3;; esac")
    runner = cli.start("run --dir run --range 3 -j 2 --publish stdout=out/{{item}}", *script)
    until((cli.cwd / "out/1").exists)
    runner.kill()
    runner.wait()
    (cli.cwd / "out/1").unlink()
    cli.go()
    cli("resume .", cwd=cli.cwd / "run", code=1)
    assert contents(cli.cwd / "out") == {"0": "0\n", "1": "1\n"}


def test_an_ended_map_can_be_published(cli):
    cli("run --dir run --range 1", "echo", "hello")
    cli("run --dir run --range 1 --publish stdout=out/{{item}}", "echo", "hello")
    assert contents(cli.cwd / "out") == {"0": "hello\n"}


@pytest.mark.parametrize(
    ("values", "publish", "words"),
    [
        ("a/x,b/x", "stdout=out/{{x.name}}", "also the name of an output of item 0"),
        ("a,a/b", "stdout=out/{{x}}", "is inside an output of item 0"),
        ("a,../b", "stdout=out/{{x}}", "item 1 would be 'out/../b', which is not inside"),
        ("../b", "stdout={{x}}", "is not inside"),
        ("run.db", "stdout=run/{{x}}", "the run's own files"),
        ("a", "gz={{x}}", "no such output"),
        ("a", "stdout={{y}}", "unknown placeholder"),
    ],
)
def test_a_bad_name_is_refused_before_anything_starts(cli, values, publish, words):
    assert words in cli.refused(f"run --dir run --product x={values} --publish {publish}", "touch", "ran")
    assert os.listdir(cli.cwd) == []


@pytest.fixture
def raw_data(cli):
    for name in ("in/s1/reads", "in/s2/reads", "other/s1/notes", "other/s2/notes"):
        (cli.cwd / name).parent.mkdir(parents=True)
        (cli.cwd / name).write_text(name)
    (cli.cwd / "list.txt").write_text("in/s1/reads\n")
    (cli.cwd / "pairs.csv").write_text("f,to\nin/s1/reads,s2\nin/s2/reads,s1\n")
    (cli.cwd / "links").mkdir()
    for link, target in {
        "alias": "in",
        "links/s1": "../in/s1/reads",
        "here": ".",
        "links/0": "../other",
    }.items():
        (cli.cwd / link).symlink_to(target)


FOLDERS, FILES = "--glob in/* --input item:dir", "--glob in/*/reads"


@pytest.mark.parametrize(
    ("source", "publish", "words"),
    [
        (FOLDERS, "d=in/{{item.name}}", "is the input 'in/s1'"),
        (FOLDERS, "d=alias/{{item.name}}", "is the input 'in/s1'"),
        (FOLDERS, "f=in/{{item.name}}/reads", "is a part of the input 'in/s1'"),
        (FILES, "d=in/{{item.parent.name}}", "holds the input 'in/s1/reads'"),
        (FILES, "f={{item}}", "is the input 'in/s1/reads'"),
        (FILES, "d=other/{{item.parent.name}}", "files that this run did not write, such as 'notes'"),
        ("--glob links/s*", "f=in/{{item.name}}/reads", "is the input 'links/s1'"),
        ("--glob links/s*", "d=in/{{item.name}}", "holds the input 'links/s1'"),
        ("--glob links/s*", "f=links/{{item.name}}", "is the input 'links/s1'"),
        (
            "--items pairs.csv --input f:file --const item=x",
            "f=in/{{to}}/reads",
            "is the input 'in/s2/reads'",
        ),
        ("--items list.txt", "f={{item}}", "is the input 'in/s1/reads'"),
        ("--items list.txt", "f=list.txt", "is the input 'list.txt'"),
        ("--range 1 --const c=list.txt --input c:file", "f=list.txt", "is the input 'list.txt'"),
        ("--range 1", "d=links/{{item}}", "is a link already"),
        ("--range 1", "f=here/run/run.db", "the run's own files"),
        ("--range 1 --const c=memory://b/0 --input c:file", "f=memory://b/{{item}}", "is the input"),
    ],
)
def test_a_name_that_would_cost_an_input_or_other_files_is_refused(cli, raw_data, source, publish, words):
    before = snapshot(cli.cwd)
    assert words in cli.refused(f"run --dir run {source} {OUTPUTS} --publish {publish}", "echo", "{{item}}")
    assert snapshot(cli.cwd) == before


def test_new_names_inside_an_input_folder_are_published_and_can_be_again(cli, raw_data):
    flags = f"run --dir run {FOLDERS} --output d:dir --publish d=in/{{{{item.name}}}}/qc"
    for _ in range(2):
        cli(flags, *sh("cp {{item}}/reads {{outputs.d}}"))
        assert contents(cli.cwd / "in/s1") == {"reads": "in/s1/reads", "qc/reads": "in/s1/reads"}


def test_a_file_replaces_a_link_and_not_what_it_leads_to(cli, raw_data):
    cli("run --range 1 --publish stdout=links/s1", "echo", "new")
    assert [(cli.cwd / name).read_text() for name in ("links/s1", "in/s1/reads")] == ["new\n", "in/s1/reads"]


def publish_and_damage(cli, kind="dir"):
    """Each attempt writes other files, and the stored copy of the first is damaged."""
    script = "mkdir -p {{outputs.d}}; echo >> tries; cp tries {{outputs.d}}/0.txt"
    script += "; test $(wc -l < tries) -gt 1 || echo x > {{outputs.d}}/1.txt"
    cli(f"run --dir run --range 1 --output d:{kind} --publish d=out", *sh(script))
    (cli.cwd / "run/data/0/0/outputs/d/0.txt").unlink()


@pytest.mark.parametrize("kind", ["dir", "list[file]", "map[file]"])
def test_a_retry_replaces_the_folder_that_the_run_published(cli, kind):
    publish_and_damage(cli, kind)
    cli("retry run --only 0")
    assert contents(cli.cwd / "out") == {"0.txt": "\n\n"}


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("notes", lambda path: path.write_text("mine")),
        ("1.txt", lambda path: path.write_text("y\n")),
        ("link", lambda path: path.symlink_to("0.txt")),
        ("empty", lambda path: path.mkdir()),
    ],
)
def test_a_published_folder_that_someone_has_changed_is_not_replaced(cli, name, make):
    publish_and_damage(cli)
    make(cli.cwd / "out" / name)
    before = snapshot(cli.cwd / "out")
    assert f"this run did not write its '{name}" in cli("retry run --only 0", code=1).stderr
    assert snapshot(cli.cwd / "out") == before
    (cli.cwd / "out" / name).rename(cli.cwd / "moved")
    cli("resume run")
    assert contents(cli.cwd / "out") == {"0.txt": "\n\n"}


def test_a_resume_keeps_what_was_added_to_a_folder_and_completes_one_that_lacks_a_file(cli):
    cli(f"run --dir run --product x=a,b {OUTPUTS} {NAMES}", *sh(WRITE))
    (cli.cwd / "out/a/notes").write_text("mine")
    (cli.cwd / "out/b/in").unlink()
    cli("resume run")
    assert contents(cli.cwd / "out") == PUBLISHED | {"a/notes": "mine"}


def test_a_folder_that_fills_while_the_item_runs_is_kept(cli):
    script = sh("mkdir out; echo mine > out/notes; touch {{outputs.d}}/x")
    assert "'notes'" in cli("run --range 1 --output d:dir --publish d=out", *script, code=1).stderr
    assert contents(cli.cwd / "out") == {"notes": "mine\n"}
