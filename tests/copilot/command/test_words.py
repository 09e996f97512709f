import pytest

from copilot.command.words import named_by
from copilot.formats.types import Signature

SIGNATURE = Signature.parse({"item": "str", "n": "int"}, {"out": "file"})


def in_script(script):
    return named_by(["sh", "-c", script], SIGNATURE)


def spellings(naming):
    return {word.spelling for word in naming.words}


def test_the_programs_are_those_of_the_command_its_wrappers_and_its_script():
    assert named_by(["nice", "-n", "5", "align", "x"], SIGNATURE).programs == ["nice", "align"]
    naming = in_script("A=1 align {{item}} | sort; if test -e x; then echo $(./count.sh); fi; $TOOL")
    assert set(naming.programs) >= {"sh", "align", "sort", "./count.sh"}
    assert {"echo", "test", "$TOOL", "A=1"}.isdisjoint(naming.programs)


@pytest.mark.parametrize(
    ("script", "word"),
    [
        ("tool 'my settings.txt'", "my settings.txt"),
        ("tool --config=settings.txt", "settings.txt"),
        ("tool < data/{{n}}.txt", "data/{{n}}.txt"),
        ("x=$(cat {{item.stem}}.bai)", "{{item.stem}}.bai"),
        ("python -c 'open(\"a.json\")'", "a.json"),
        ("cd scripts/{{n}} && sh tool.sh", "scripts/{{n}}/tool.sh"),
        ("python3 -m lab.tool", "lab/tool.py"),
        ("align --reads={{n}}.fq,{{item}}.fq", "{{item}}.fq"),
        ('. "$REF/env.sh"', "$REF/env.sh"),
    ],
)
def test_a_word_that_may_name_a_file_is_found(script, word):
    assert word in spellings(in_script(script))


@pytest.mark.parametrize("write", [">> log", "> log", "2>log", "| tee -a log", "; touch log", "&>> log"])
def test_a_file_that_is_written_is_left_out_even_if_it_is_read_too(write):
    assert "log" not in spellings(in_script(f"wc -l log {write}"))


def test_an_input_is_a_target_only_if_it_is_not_read():
    assert in_script("echo x >> {{item}}").targets == {"item"}
    assert in_script("sort {{item}} > t; cat t > {{item}}").targets == set()


def test_a_word_with_an_output_is_no_source():
    assert spellings(in_script("tool {{outputs.out}}.tmp")) == {"sh", "tool"}


def test_a_word_gets_the_items_values_and_the_variables():
    (word,) = (each for each in in_script("cat $DATA/{{n}}-{{index}}").words if each.names)
    assert word.text({"n": 7}, 2, {"DATA": "/d"}) == "/d/7-2"


def test_variables_are_found_by_a_dollar_or_by_capitals():
    assert in_script("A=1 tool $b ${C:-x} data/README.md; printenv MODEL").variables == ["b", "C", "MODEL"]
