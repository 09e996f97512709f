"""Sources that add up, the flags that say how a file is written, and the notes on what was guessed."""

import gzip
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.cli.shell import sh


@pytest.fixture
def printed(cli, caplog):
    """The words of each command of a dry run, or of a streamed one, over these files."""

    def run(flags, *words, **files):
        for name, text in files.items():
            (cli.cwd / name.replace("_", ".")).write_bytes(text if isinstance(text, bytes) else text.encode())
        caplog.clear()
        if "--stream" in flags:
            return cli(f"run {flags}", "echo", *words).stdout.splitlines()
        lines = cli(f"run --dry-run {flags}", "echo", *words).stdout.splitlines()
        return [line.removeprefix("echo ").replace("'", "") for line in lines]

    return run


def test_globs_add_up_and_a_file_counts_once(printed):
    flags = "--glob *.png --glob *.jpg --glob a.* --product n=1,2 --input n:int"
    found = printed(flags, "{{item}}", "{{n}}", a_jpg="", b_png="")
    assert found == ["b.png 1", "b.png 2", "a.jpg 1", "a.jpg 2"]


@pytest.mark.parametrize("stream", ["", "--stream"])
def test_items_files_add_up_and_cross_with_a_product(printed, stream):
    files = {"a_csv": "x,y\n1,2\n", "e_csv": "", "b_tsv_gz": gzip.compress(b"y\tx\n4\t3\n")}
    flags = f"--items a.csv --items e.csv --items b.tsv.gz --product n=u,v {stream}"
    assert printed(flags, "{{x}}{{y}}{{n}}", **files) == ["12u", "12v", "34u", "34v"]


def test_a_document_has_the_same_sources(cli):
    (cli.cwd / "a.csv").write_text("%x\n1,2\n")
    items = {"files": ["a.csv", "a.csv"], "noHeader": True, "comment": "%", "product": {"n": [7]}}
    spec = {"items": items, "command": ["echo", "{{column_2}}{{n}}"]}
    (cli.cwd / "m.json").write_text(
        json.dumps({"apiVersion": "arraynode.dev/v1alpha1", "kind": "ArrayNode", "spec": spec})
    )
    assert cli("run --dry-run m.json").stdout == "echo 27\n" * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--range 1 --range 2", "--range can be given only once"),
        ("--items-from a --items-from b", "--items-from can be given only once"),
        ("--glob *.csv --glob *.gone", "no file matches '*.gone'"),
        ("--glob *.csv --items a.csv", "exactly one"),
        ("--glob *.csv -0", "-0 needs --items"),
        ("--items a.csv --comment //", "one character"),
        ("--items a.csv --items b.csv", "b.csv has the inputs y:str, and a.csv has x:str"),
        ("--items a.csv --product x=1", "--product x: the items have an input of that name"),
    ],
)
def test_sources_that_do_not_go_together_are_refused(cli, flags, message):
    (cli.cwd / "a.csv").write_text("x\n1\n")
    (cli.cwd / "b.csv").write_text("y\n1\n")
    assert message in cli.refused(f"run {flags}", "true")


@pytest.mark.parametrize("stream", ["", "--stream"])
@pytest.mark.parametrize(
    ("name", "text", "flags", "word", "items", "note"),
    [
        ("s_tsv", "a\tb\nc\td\n", "", "{{index}}", ["0"], "--no-header"),
        ("s_tsv", "a\tb\nc\td\n", "--no-header", "{{column_2}}", ["b", "d"], None),
        ("s", "a;b\nc;d\n", "--no-header", "{{column_2}}", ["b", "d"], None),
        ("s_csv", "x,y\n#a,1\n#b,2\n", "", "{{x}}", ["#a", "#b"], "line 2: a row that starts with #"),
        ("s_csv", "x,y\n#a,1\n", "--comment=", "{{x}}", ["#a"], None),
        ("s_csv", '# x, "y\nx,y\n#a,"\nb,"2\n#"\n', "--comment #", "{{x}}", ["b"], None),
        ("s_txt", "a\n#b\n", "", "{{item}}", ["a", "#b"], "--comment"),
        ("s_txt", "a\nb \nc\t", "", "[{{item}}]", ["[a]", "[b ]", "[c\t]"], "line 2: the space at the end"),
        ("s_txt", "%\na%\n%b\n", "--comment %", "{{item}}", ["a%"], None),
        ("s", "#a\0b#\0", "-0 --comment #", "{{item}}", ["b#"], None),
        ("s", '# c\n{"x": 1}\n# d\n{"x": 2}\n', "--comment #", "{{x}}", ["1", "2"], None),
        ("s_jsonl", '{"x": 1.10}\n{"x": 1.20}\n', "", "{{x}}", ["1.1", "1.2"], "--input x:str"),
        ("s_jsonl", '{"x": 1.10}\n{"x": 2}\n', "--input x:str", "{{x}}", ["1.10", "2"], None),
        ("s_jsonl", '{"x": [{"y": 1.10}]}\n', "", "{{x}}", ['[{"y": 1.1}]'], "quotes keep it"),
        ("s_csv", "Index,outputs\nACGT,o\n", "", "{{inputs.index}}{{outputs}}", ["ACGTo"], None),
        ("s_csv", "inputs,x\na/b,c\n", "", "{{inputs}}{{inputs.x}}{{inputs.inputs.name}}", ["a/bcb"], None),
    ],
)
def test_a_guess_gets_one_note_and_a_flag_settles_it(
    printed, caplog, stream, name, text, flags, word, items, note
):
    assert printed(f"--items {name.replace('_', '.')} {flags} {stream}", word, **{name: text}) == items
    assert [note in message for message in caplog.messages] == ([True] if note else [])


@pytest.mark.parametrize("title", ["Samples of run 5, March", "# sample, reads", "Run 5,March,lab", "s0,z"])
def test_a_title_is_passed_over_with_a_note(cli, caplog, title):
    (cli.cwd / "s.csv").write_text(f"{title}\nsample,fq\ns1,a\n")
    assert cli("run --items s.csv", "echo", "{{sample}}").stdout == "s1\n"
    (note,) = caplog.messages
    assert "line 2: 'sample,fq' is taken for the header, and what is above it for a title" in note


def test_only_a_bare_index_is_ambiguous_beside_such_a_column(cli):
    (cli.cwd / "s.csv").write_text("id,index\ns1,ACGT\n")
    assert "{{inputs.index}}" in cli.refused("run --items s.csv", "echo", "{{index}}")
    assert cli("run --dir run --items s.csv", *sh("echo {{id}} $ARRAYNODE_INDEX")).stdout == "s1 0\n"
    assert cli.results()[0]["inputs"] == {"id": "s1", "index": "ACGT"}


@pytest.mark.parametrize("stream", ["", "--stream"])
def test_items_between_nuls_keep_every_byte(cli, stream):
    (cli.cwd / "s.csv").write_bytes(b'[1]\0a\r\nb\n\0 \0\0#"x\0caf\xe9')
    cli(f"run --dir run --items s.csv -0 {stream}", *sh("test -n {{item}}"))
    assert [row["inputs"]["item"] for row in cli.results()] == ["[1]", "a\r\nb\n", " ", '#"x', "caf\udce9"]


@pytest.mark.parametrize(
    ("source", "script", "hint"),
    [
        ("--product a=1 --const c=1", "echo {{c}} {{index}}", "does not name its item: add {{a}}"),
        ("--range 1", "echo {}", "{} reaches the command as it is"),
        ("--range 1", "cp {{item}} {.}.png", "{.} reaches the command as it is"),
        ("--range 1", "find {{item}} -exec cat {} +", None),
        ("--range 1", "echo ${#}", None),
        ("--product a=1", "cat $ARRAYNODE_INPUTS/a", None),
    ],
)
def test_the_habits_of_xargs_get_a_hint(cli, source, script, hint):
    said = cli(f"run --dry-run {source}", *sh(script)).stderr
    assert hint in said if hint else not said


@pytest.mark.parametrize(
    ("flags", "script", "is_used"),
    [
        ("", "echo {{id}}", False),
        ("", "echo {{Score}}", True),
        ("--input score:float", "echo {{id}}", True),
        ("--publish stdout=out/{{score}}", "echo {{id}}", True),
        ("", "echo {{id}}; cat $ARRAYNODE_INPUTS/score", True),
        ("", "./reads-its-inputs-as-files", True),
    ],
)
def test_a_column_is_used_if_it_is_named_or_the_task_may_read_any(cli, flags, script, is_used):
    parquet.write_table(pa.table({"id": ["a"], "score": [float("nan")]}), cli.cwd / "s.parquet")
    done = cli(f"run --dry-run --items s.parquet {flags}", *sh(script), code=2 * is_used)
    assert ("nan is not a float" in done.stderr) == is_used


def test_files_may_differ_in_a_column_that_is_not_used(cli, printed):
    for name, score in (("a", 1.5), ("b", float("nan")), ("c", None)):
        parquet.write_table(pa.table({"id": [name], "score": [score]}), cli.cwd / name)
    assert printed("--items a --items b --items c", "{{id}}") == ["a", "b", "c"]
    assert "all files need the same names" in cli.refused("run --items a --items c", "echo", "{{score}}")
