import pytest

from arraynode.executors.local import LocalExecutor, workers


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def executor(tmp_path):
    with LocalExecutor(processes=1, cwd=tmp_path) as executor:
        yield executor


@pytest.fixture
def in_workers(monkeypatch):
    """Takes code that each new worker is to run before it serves, as a monkeypatch does not reach it."""

    def add(code):
        *start, serve = workers._PROGRAM.splitlines()
        monkeypatch.setattr(workers, "_PROGRAM", "\n".join([*start, code, serve]))

    return add
