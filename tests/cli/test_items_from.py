import shutil

from arraynode.cli import driving
from arraynode.hosting.chains import upstream_run
from tests.cli.shell import WAIT, sh
from tests.hosting.stores.test_sample import SAMPLES

DOWN = "run --items-from a --dir run"


def test_outputs_pass_with_their_types_and_a_retry_follows_the_upstreams(cli):
    script = "test {{item}} != 1 -o -e go && echo {{item}} | tee {{outputs.n}} > {{outputs.f}}"
    cli("run --range 3 --dir a --output n:int --output f:file", *sh(script), code=1)
    assert "cannot be str" in cli.refused(f"{DOWN} --input n:str", "true")
    assert cli(DOWN, *sh("echo {{n}} $(cat {{f}})"), code=1).stdout == "0 0\n2 2\n"
    assert "upstream" in cli.results()[1]["error"]
    assert "upstream" in cli("report run -o -").stdout
    assert '\n1,"failed",1,"","",' in cli("results run --format csv").stdout
    cli.go()
    cli("retry a")
    assert cli("retry run").stdout == "0 0\n1 1\n2 2\n"
    assert [each["inputs"]["n"] for each in cli.results()] == [0, 1, 2]


def test_it_starts_with_its_upstream_and_waits_while_that_is_stopped(cli):
    down = cli.start(DOWN, "echo", "<{{item}}>")
    assert "a is not set up yet" in down.stderr.readline()
    up = cli.start(
        "run --range 2 --dir a", *sh(f"if [ {{{{item}}}} = 1 ]; then {WAIT}; fi; echo {{{{item}}}}")
    )
    assert down.stdout.readline() == "<0>\n"
    up.terminate()
    assert any("the upstream run is stopped" in line for line in down.stderr)
    assert "the upstream run is stopped" in cli("status run").stdout
    assert "the upstream run is stopped" in cli.status()["waiting"]
    down.terminate()
    assert down.wait() == 130
    cli.go()
    cli("resume a")
    assert cli("resume run").stdout == "<0>\n<1>\n"


def test_a_stream_can_be_the_upstream(cli):
    cli("run --items - --stream --dir a", "echo", "{{item}}", input="x\ny\n")
    assert cli(DOWN, "echo", "{{stdout}}!").stdout == "x!\ny!\n"


def test_an_upstream_that_is_gone_or_replaced_is_named_and_one_that_moved_is_found(cli, monkeypatch):
    monkeypatch.setattr(upstream_run, "SET_UP_SECONDS", 0)
    command = sh("test -e go && echo {{item}}")
    cli("run --range 1 --dir a", "echo", "x")
    cli(DOWN, *command, code=1)
    shutil.move(cli.cwd / "a", cli.cwd / "moved")
    assert f"no run folder at {cli.cwd / 'a'}" in cli.refused("retry run")
    assert "no run folder at a" in cli(DOWN, *command, code=2).stderr
    cli("run --range 1 --dir a", "echo", "y")
    assert "now holds another run" in cli.refused("retry run")
    cli("run --items-from moved --dir run", *command, code=1)
    cli.go()
    assert cli("retry run").stdout == "x\n"


def test_results_as_items_point_to_the_flag(cli):
    cli("run --range 1 --dir a", "true")
    (cli.cwd / "r.csv").write_text(cli("results a --format csv").stdout)
    assert "--items-from" in cli.refused("run --items r.csv", "true")
    for command in (["true"], ["echo", "{{y}}"]):
        for flags in ("run --items -", "run --items - --stream"):
            assert "--items-from" in cli.refused(flags, *command, input=cli("results a").stdout)


def test_an_upstream_that_goes_while_it_is_waited_for_is_named(cli, monkeypatch):
    shutil.copytree(SAMPLES / "v2-stream", cli.cwd / "a")
    monkeypatch.setattr(upstream_run, "_WATCH_SECONDS", 0)
    monkeypatch.setattr(driving, "say", lambda _line: shutil.rmtree(cli.cwd / "a"))
    assert f"no run folder at {cli.cwd / 'a'}" in cli(DOWN, "true", code=2).stderr
