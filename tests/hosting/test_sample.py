import shutil
from pathlib import Path

from tests.cli.shell import Shell

SAMPLE = Path(__file__).parents[1] / "samples/run-folder/v1"


def test_a_stopped_run_folder_of_format_1_opens_and_resumes(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "run")
    cli = Shell(tmp_path)
    assert cli.status()["counts"]["succeeded"] == 2
    assert cli("resume run").stdout == "item 0\nitem 1\nitem 2\n"
    assert [result["outputs"] for result in cli.results()] == [{"square": n} for n in (0, 1, 4)]
