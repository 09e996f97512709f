import re
import threading

import pytest

from arraynode.report import usage
from arraynode.storage.records.archive import Archive
from copilot.storage import StorageUnavailable
from tests.cli.test_usage import run_each
from tests.report.html.test_report import report


def test_a_sample_is_owned_up_to_and_the_page_names_the_hungriest(cli, monkeypatch):
    run_each(cli, ["hold 60 0.4", "hold 90 0.4", "hold 70 0.4"])
    assert "sample" not in cli("status run").stdout
    assert re.findall(r"(\d) +\d\d\S* MiB", report(cli.cwd).partition("Hungriest items")[2]) == [
        "1",
        "2",
        "0",
    ]
    monkeypatch.setattr(usage, "ON_DISK", 2)
    lines = cli("status run").stdout.splitlines()
    assert lines[1].startswith("usage (median/most in a sample of 2): time ")
    assert re.fullmatch(r"most memory in the sample: item \d \(.* MiB\), item \d \([^,]* MiB\)", lines[2])


@pytest.mark.parametrize("hangs", [False, True])
def test_status_outlasts_storage_that_is_out_of_reach(cli, monkeypatch, hangs):
    run_each(cli, ["true"])
    over = threading.Event()

    def record(*_):
        over.wait(None if hangs else 0)
        raise StorageUnavailable("s3://bucket", "no route")

    monkeypatch.setattr(Archive, "record", record)
    monkeypatch.setattr(usage, "PATIENCE_SECONDS", 0.2)
    try:
        assert cli("status run").stdout.splitlines()[1:] == [
            "usage: the records could not be read in time. `results --usage` waits for them"
        ]
    finally:
        over.set()
