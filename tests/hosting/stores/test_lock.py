import errno
import fcntl
import os
import stat

import pytest

from arraynode.hosting.stores import lock
from arraynode.hosting.stores.sqlite import SqliteStore
from copilot.storage import LOCK_FILE
from tests.cli.shell import WAIT, sh


@pytest.fixture
def nfs(monkeypatch):
    """An exclusive lock needs a file that is open for writing, and a folder's lock reaches no server."""
    real = fcntl.flock

    def flock(descriptor, how):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            return
        if how & fcntl.LOCK_EX and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real(descriptor, how)

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock, "_RETRY_SECONDS", 0)


def test_another_machine_sees_the_runner_until_it_is_killed(nfs, cli, tmp_path):
    runner = cli.start("run --dir run --range 1 --output-prefix outside", *sh(WAIT))
    cli.started(0)
    assert lock.is_locked(tmp_path / "run")
    assert lock.is_locked(tmp_path / "outside")
    for command in ("resume run", "retry run", "rm run"):
        assert "in use" in cli.refused(command)
    runner.kill()
    runner.wait()
    assert not lock.is_locked(tmp_path / "run")
    cli.go()
    cli("rm run --data")
    assert not (tmp_path / "run").exists()
    assert not (tmp_path / "outside").exists()


def test_a_store_has_one_host_on_nfs(nfs, tmp_path):
    first = SqliteStore(tmp_path / "maps.db")
    with pytest.raises(lock.Busy):
        SqliteStore(tmp_path / "maps.db")
    first.close()
    SqliteStore(tmp_path / "maps.db").close()


def test_the_lock_of_a_file_that_its_last_holder_removed_does_not_count(nfs, tmp_path, monkeypatch):
    def remove_first(descriptor, how):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            monkeypatch.setattr(fcntl, "flock", flock)
            (tmp_path / LOCK_FILE).unlink()
        flock(descriptor, how)

    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", remove_first)
    with lock.locked(tmp_path):
        assert lock.is_locked(tmp_path)
    assert os.listdir(tmp_path) == []


def test_this_machine_sees_a_lock_whose_file_was_deleted(tmp_path):
    with lock.locked(tmp_path):
        (tmp_path / LOCK_FILE).unlink()
        assert lock.is_locked(tmp_path)


def test_a_file_system_without_locks_is_named(cli, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert "run: its file system has no locks" in cli.refused("run --dir run --range 1", "true")
