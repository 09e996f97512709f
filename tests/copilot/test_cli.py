from pathlib import Path

import pytest
from click.testing import CliRunner

from copilot.cli import main
from copilot.formats.records import Commit, read_record
from copilot.formats.table import write_table
from copilot.formats.types import parse_type


@pytest.fixture
def copilot(prefix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table(prefix, {"n": parse_type("int")}, {}, [{"n": 5}, {"n": 6}])
    settings = {"PREFIX": prefix, "INDEX": "1", "ATTEMPT": "0", "INPUTS": "in", "OUTPUTS": "out"}
    return lambda line: CliRunner().invoke(main, line, env={f"ARRAYNODE_{k}": v for k, v in settings.items()})


def test_an_item_is_downloaded_and_committed_once(copilot, prefix):
    assert copilot("download").exit_code == 0
    for text in (Path("in/n").read_text(), "7"):
        Path("out/m").write_text(text)
        assert copilot("upload --output m:int").exit_code == 0
        assert read_record(prefix, 1, 0) == Commit({"m": 6})


@pytest.mark.parametrize(
    ("flags", "cause"), [("--exit-code 3", "exit code 3"), ("--output m:int", "output 'm' is missing")]
)
def test_a_failed_task_commits_nothing(copilot, prefix, flags, cause):
    assert copilot(f"upload {flags}").exit_code == 1
    assert read_record(prefix, 1, 0).cause == cause


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("download --index 2", "no item 2"),
        ("download --prefix absent", "absent/items.json"),
        ("upload --output m:integer", "unknown type 'integer'"),
    ],
)
def test_bad_usage_is_named(copilot, line, named):
    result = copilot(line)
    assert result.exit_code == 2
    assert named in result.stderr
