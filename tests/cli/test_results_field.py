from tests.cli.shell import sh


def test_each_item_has_one_line_and_one_with_no_result_is_named(cli):
    cli("run --range 3 --dir run -j 1", *sh("seq {{item}}; test {{item}} != 0"), code=1)
    done = cli("results run --field stdout", code=1)
    assert done.stdout == '\n1\n"1\\n2\\n"\n'
    assert "item 0 (exit code 1" in done.stderr
    assert cli("results run --field item").stdout == "0\n1\n2\n"
    assert "the fields are stdout, item, index, phase" in cli.refused("results run --field out")
    assert "--format csv" in cli.refused("results run --field item --format csv")


def test_an_output_wins_over_an_input_of_its_name(cli):
    cli("run --range 1 --dir run --output item:json", *sh("echo '{\"a\": [null]}' > {{outputs.item}}"))
    assert cli("results run --field item").stdout == '{"a": [null]}\n'
    assert cli("results run --field inputs.item").stdout == "0\n"


def test_a_figure_of_usage_is_a_field(cli):
    cli("run --dir run --range 1", "sleep", "0.1")
    assert float(cli("results run --field seconds").stdout) >= 0.1
