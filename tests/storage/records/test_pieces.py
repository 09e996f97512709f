import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from arraynode.storage.records import pieces
from arraynode.storage.records.archive import Archive, LostResult
from arraynode.storage.records.pieces import remove_pieces
from copilot import storage
from copilot.formats import records
from copilot.formats.checksums import Checksum
from copilot.formats.entries import Entry
from copilot.formats.records import Commit, Origin
from copilot.storage import remote
from tests.waiting import until

SAMPLE = Path(__file__).parents[2] / "samples/workers/journal-v1"


def entry(index, number=0):
    printed = b"item %d\n" % index
    record = records.encode(Commit({}).with_stdout(Checksum().after(printed)), Origin("map", index, number))
    return Entry(index, number, "committed", "", record, printed, b"note")


def printed(archive, index, number=0):
    return b"".join(archive.stdout(index, number, archive.commit(index, number)))


@pytest.fixture
def prefix(tmp_path):
    return f"memory://{tmp_path}"


def test_a_reader_finds_what_is_stored_after_its_first_look(prefix):
    reader, writer = Archive(prefix, "map"), Archive(prefix, "map", writable=True)
    assert reader.record(998, 0) is None
    writer.save_entries([entry(998), entry(1001)])
    assert printed(reader, 998) == b"item 998\n"
    writer.save_entries([entry(999), entry(5, 1)])
    assert [printed(reader, *each) for each in [(999,), (1001,), (5, 1)]] == [
        b"item %d\n" % n for n in (999, 1001, 5)
    ]
    assert (reader.log_tail(5, 1, "stderr", 2), reader.record(5, 0)) == (b"te", None)


def test_an_attempt_that_was_cut_short_and_ran_again_reads_as_its_second_run(prefix):
    archive = Archive(prefix, "map", writable=True)
    archive.save_entries([Entry(0, 0, "stopped", "", None, b"cut", b"")])
    assert (archive.record(0, 0), archive.log_head(0, 0, "stdout", 9)) == (None, b"cut")
    archive.save_entries([entry(0)])
    assert printed(archive, 0) == b"item 0\n"


def test_a_damaged_piece_loses_only_its_own_results_and_a_retry_mends_them(prefix):
    archive = Archive(prefix, "map", writable=True)
    archive.save_entries([entry(0), entry(2)])
    [name] = remote.names_below(prefix)
    storage.write_bytes(url := f"{prefix}/{name}", storage.read_bytes(url)[:-1])
    archive.save_entries([entry(1), entry(2, 1)])
    with pytest.raises(LostResult, match=f"{name} is damaged"):
        archive.commit(2, 0)
    assert [printed(archive, 1), printed(archive, 2, 1)] == [b"item 1\n", b"item 2\n"]


def test_removal_spares_a_users_file_in_a_folder_of_that_name(prefix):
    Archive(prefix, "map", writable=True).save_entries([entry(0)])
    storage.write_bytes(f"{prefix}/journal/0/notes.txt", b"mine")
    remove_pieces(prefix)
    assert remote.names_below(prefix) == ["journal/0/notes.txt"]


def test_the_sample_opens_whole(prefix):
    for path in SAMPLE.glob("*/*"):
        storage.write_bytes(f"{prefix}/journal/{path.relative_to(SAMPLE)}", path.read_bytes())
    assert [printed(Archive(prefix, "map"), index) for index in (0, 1001)] == [b"item 0\n", b"item 1001\n"]


def test_readers_that_miss_together_share_a_listing(prefix, monkeypatch):
    Archive(prefix, "map", writable=True).save_entries([entry(index) for index in range(8)])
    reader, listings, asked, names_below = Archive(prefix, "map"), [], [], remote.names_below
    assert reader.has_attempts(8)

    def listing(folder):
        until(lambda: len(set(asked)) == 8)
        listings.append(folder)
        return names_below(folder)

    def clock():
        asked.append(threading.get_ident())
        return len(asked)

    monkeypatch.setattr(remote, "names_below", listing)
    monkeypatch.setattr(pieces, "time", SimpleNamespace(monotonic=clock))
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda index: reader.record(index, 0), range(8)))
    assert len(listings) <= 2
