"""`results --failed`."""

import json

import arraynode
from tests.cli.shell import sh


def test_every_form_gives_the_failed_items_alone(cli):
    cli("run --dir run --product x=a,b,c,d,e", *sh("case {{x}} in b|d|e) exit 3;; esac"), code=1)
    lines = cli("results run --failed").stdout.splitlines()
    assert list(map(json.loads, lines)) == [cli.results()[index] for index in (1, 3, 4)]
    assert [row[0] for row in cli("results run --failed --format csv").stdout.splitlines()[1:]] == list("134")
    done = cli("results run --failed --field x")
    assert (done.stdout, done.stderr) == ("b\nd\ne\n", "")


def test_items_that_never_ran_are_counted(cli):
    cli("run --dir run --range 3 -j 1 --fail-fast", *sh("exit 1{{item}}"), code=1)
    done = cli("results run --failed --field index")
    assert done.stdout == "0\n"
    assert "has not ended: 2 more" in done.stderr


def test_a_function_has_failed_results_too(cli):
    arraynode.map(int, ["1", "x"], dir=cli.cwd / "run", errors="return", parallelism=1)
    assert cli("results run --failed --field item").stdout == "x\n"
