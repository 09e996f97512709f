"""SQLite files on a disk that machines share, and on one that is full."""

import errno
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from arraynode.hosting.stores.sqlite import SqliteStore
from arraynode.sinks.sqlite import SqliteSink
from arraynode.storage.records.journal import FILE_NAME, Journal
from arraynode.storage.sqlite import files as sqlite_files
from copilot.storage import StorageUnavailable
from tests.cli.shell import WAIT, sh
from tests.waiting import until

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Say which kind of file system the test's folder is on."""

    def mount(kind):
        mounts = [
            SimpleNamespace(mountpoint=str(place), fstype=each)
            for place, each in [("/", "ext4"), (tmp_path, kind)]
        ]
        monkeypatch.setattr(psutil, "disk_partitions", lambda **_: mounts)
        sqlite_files._file_system_of.cache_clear()

    monkeypatch.setattr(sqlite_files, "_TRY_SECONDS", 0.01)
    monkeypatch.setattr(sqlite_files, "_PAUSE_SECONDS", 0.01)
    return mount


def with_wal(folder):
    """The names of the SQLite files whose header asks for a write-ahead log."""
    heads = {path.name: path.read_bytes()[:20] for path in folder.rglob("*") if path.is_file()}
    return {name for name, head in heads.items() if head.startswith(b"SQLite format 3") and head[18] == 2}


@pytest.mark.parametrize(
    ("kind", "expected"), [("xfs", {FILE_NAME, "maps.db"}), ("nfs4", set()), ("never-heard-of", set())]
)
def test_only_a_machines_own_disk_gets_a_write_ahead_log(mount, cli, tmp_path, kind, expected):
    mount(kind)
    for name in ("run", "hits"):
        assert cli(f"run --dir {name} --range 3 --cache cache", "echo", "{{item}}").stdout == "0\n1\n2\n"
    SqliteStore(tmp_path / "maps.db").close()
    assert with_wal(tmp_path) == expected


def test_the_logs_of_an_earlier_release_are_folded_in_on_a_shared_disk(mount, cli, tmp_path):
    mount("ext4")
    shutil.copytree(SAMPLES / "run-folder/v1-killed", tmp_path / "own")
    expected = list(Journal(tmp_path / "own/data", writable=False).records())
    mount("nfs")
    shutil.copytree(SAMPLES / "run-folder/v1-killed", shared := tmp_path / "shared")
    shutil.copy(SAMPLES / "host-store/v1.db", shared)
    assert with_wal(shared) == {FILE_NAME, "events.db", "v1.db"}
    assert list(Journal(shared / "data", writable=False).records()) == expected != []
    SqliteSink(shared / "events.db").close()
    SqliteStore(shared / "v1.db").close()
    assert (with_wal(shared), list(shared.rglob("*-shm"))) == (set(), [])


def test_a_log_in_use_on_the_file_server_is_not_read_from_a_client(mount, tmp_path):
    mount("ext4")
    with closing(Journal(tmp_path, writable=True)) as on_server:
        on_server.put(0, 0, b"record", None, None)
        mount("nfs")
        with pytest.raises(StorageUnavailable, match="read it there"):
            Journal(tmp_path, writable=False).get(0, 0, "record")
    assert Journal(tmp_path, writable=False).get(0, 0, "record") == b"record"


@pytest.mark.parametrize("kind", ["nfs", "ext4"])
def test_a_reader_undoes_the_half_commit_of_a_killed_writer(mount, tmp_path, kind):
    mount("nfs")
    with closing(Journal(tmp_path, writable=True)) as journal:
        journal.put(0, 0, b"whole", None, None)
    script = "PRAGMA cache_size = 1; BEGIN; UPDATE attempts SET record = zeroblob(1000000)"
    code = "import os, sqlite3, sys; c = sqlite3.connect(sys.argv[1]).executescript(sys.argv[2]); os._exit(0)"
    subprocess.run([sys.executable, "-c", code, tmp_path / FILE_NAME, script], check=True)
    assert (tmp_path / f"{FILE_NAME}-journal").exists()
    mount(kind)
    assert Journal(tmp_path, writable=False).get(0, 0, "record") == b"whole"


@pytest.mark.parametrize("name", ["run.db", "events.db", f"data/{FILE_NAME}"])
def test_a_runner_waits_for_a_reader_that_hangs(mount, cli, tmp_path, caplog, name):
    def hang():
        cli.started(0)
        with closing(sqlite3.connect(tmp_path / "run" / name, timeout=60)) as reader:
            reader.executescript("BEGIN; SELECT * FROM sqlite_master")
            cli.go()
            until(lambda: f"another process holds a lock on {tmp_path / 'run' / name}" in caplog.text)

    mount("nfs")
    with ThreadPoolExecutor() as threads:
        hung = threads.submit(hang)
        assert cli("run --dir run --range 1", *sh(f"{WAIT}; echo done")).stdout == "done\n"
        hung.result()


@pytest.fixture
def disk(tmp_path):
    """A small disk. Mounting one takes a privilege."""
    (folder := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=1m,nr_inodes=64", "tmpfs", folder]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("no disk can be mounted")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def use_up(disk, what):
    script = {"bytes": "cat /dev/zero > pad", "inodes": "touch $(seq 64)"}[what]
    assert subprocess.run(["sh", "-c", script], cwd=disk, capture_output=True).returncode


@pytest.mark.parametrize("what", ["bytes", "inodes"])
@pytest.mark.parametrize(
    "opener", [SqliteSink, SqliteStore, lambda path: Journal(path.parent, writable=True)]
)
def test_a_full_disk_is_named_whichever_file_meets_it(disk, what, opener):
    use_up(disk, what)
    with pytest.raises(OSError, match=r"is full|No space") as raised:
        opener(disk / "file")
    assert raised.value.errno == errno.ENOSPC


@pytest.mark.parametrize("what", ["bytes", "inodes"])
def test_a_run_whose_events_meet_a_full_disk_says_so(cli, tmp_path, disk, what):
    cli("run --dir run --range 1", "false", code=1)
    shutil.move(tmp_path / "run/events.db", disk)
    (tmp_path / "run/events.db").symlink_to(disk / "events.db")
    use_up(disk, what)
    last_line = cli("retry run", "true", code=1).stderr.splitlines()[-1]
    assert "events.db: database or disk is full" in last_line or "events.db: No space left" in last_line


@pytest.mark.parametrize("what", ["bytes", "inodes"])
def test_a_run_can_be_removed_from_a_full_disk(cli, disk, what):
    cli("run --dir disk/run --range 1", "true")
    use_up(disk, what)
    cli("rm disk/run")
    assert not (disk / "run").exists()
