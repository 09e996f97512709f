import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from arraynode import MapPhase
from arraynode.sinks.sqlite import SqliteSink
from tests.host import Host, fates

SAMPLE = Path(__file__).parents[1] / "samples/sink/v1.sql"


def test_it_holds_a_maps_final_state_when_opened_again(tmp_path):
    with SqliteSink(tmp_path / "events") as sink:
        status = Host(fates(fail=[1, (2, 0)]), size=4, retries=1, keep_going=True, sink=sink).finish()
    with SqliteSink(tmp_path / "events") as sink:
        assert sink.phase_of("test") is MapPhase.FAILED
        assert [sink.subtask_of("test", index) for index in range(4)] == list(status.subtasks())


def test_format_1_opens(tmp_path):
    with closing(sqlite3.connect(tmp_path / "events")) as db:
        db.executescript(SAMPLE.read_text())
    with SqliteSink(tmp_path / "events") as sink:
        _, phase, attempt, cause = sink.subtask_of("test", 1)
    assert (phase.label, attempt, cause) == ("failed", 1, "exit code 1")


def test_a_later_format_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "events")) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(ValueError, match="version 2"):
        SqliteSink(tmp_path / "events")


def test_a_damaged_file_is_refused(tmp_path):
    (tmp_path / "events").write_text("not a database" * 100)
    with pytest.raises(ValueError, match="damaged"):
        SqliteSink(tmp_path / "events")
