"""A real Slurm, from `testslurm`, and its fixtures. A test that uses one gets the marker `slurm`."""

import os
import subprocess
import uuid
from contextlib import ExitStack
from functools import cache

import pytest

from tests.cluster.provider import HERE, HOME
from tests.waiting import until

SMALL_ARRAYS = "MaxArraySize=11"
NEWEST, OLDEST = "24.11", "22.05"
on_each_version = pytest.mark.parametrize("slurm_version", [NEWEST, OLDEST])


class Slurm:
    """A context manager. `settings` are added to slurm.conf, and `programs` is the folder for PATH."""

    def __init__(self, *settings, version=NEWEST):
        self._settings, self._version = settings, version
        self.state = HOME / f"slurm-state-{uuid.uuid4().hex[:8]}"
        self.programs = self.state / "bin"

    def __enter__(self):
        self._script("up", str(os.getpid()), *self._settings)
        return self

    def __exit__(self, *_):
        self._script("down")

    def run(self, program, *arguments):
        """What a client, such as scancel, prints."""
        return _output(self.programs / program, *arguments)

    def queue(self, fields="%i"):
        """A line for each job that has not ended, in squeue's format."""
        return self.run("squeue", "--noheader", "--array", f"--format={fields}").splitlines()

    def set_down(self, node):
        self.run("scontrol", "update", f"node={node}", "state=down", "reason=test")

    def resume(self, node):
        self.run("scontrol", "update", f"node={node}", "state=resume")

    def stop_controller(self):
        self._script("stop-controller")

    def start_controller(self):
        self._script("start-controller")

    def _script(self, *arguments):
        variables = {"TESTSLURM_STATE": str(self.state), "TESTSLURM_VERSION": self._version}
        _output("bash", HERE / "testslurm", *arguments, **variables)


def _output(*command, **variables):
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip() or f"{command} exited with {done.returncode}")
    return done.stdout


def pytest_configure(config):
    config.addinivalue_line("markers", "slurm: needs Slurm")


def pytest_itemcollected(item):
    if "slurm_can_run" in getattr(item, "fixturenames", ()):
        item.add_marker("slurm")


@pytest.fixture(scope="session")
def slurm_can_run():
    try:
        _output("bash", HERE / "testslurm", "check")
    except RuntimeError as lack:
        pytest.skip(str(lack))


def _use(slurm, monkeypatch):
    monkeypatch.setenv("PATH", str(slurm.programs), prepend=os.pathsep)
    monkeypatch.setenv("ARRAYNODE_SLURM_POLL_SECONDS", "0.25")
    return slurm


@pytest.fixture(scope="session")
def shared_slurm(slurm_can_run):
    """Gives this pytest process's Slurm of a version, which starts when it is first asked for."""
    with ExitStack() as stack:
        yield cache(lambda version: stack.enter_context(Slurm(SMALL_ARRAYS, version=version)))


@pytest.fixture
def slurm_version():
    """The mark `on_each_version` overrides this fixture."""
    return NEWEST


@pytest.fixture
def slurm(shared_slurm, slurm_version, monkeypatch):
    """The Slurm of this pytest process, first on PATH, with an empty queue. Leave its servers alone."""
    shared = shared_slurm(slurm_version)
    yield _use(shared, monkeypatch)
    shared.run("scancel", "--me")
    until(lambda: not shared.queue(), 60, 0.2)


@pytest.fixture
def start_slurm(slurm_can_run, monkeypatch):
    """Starts a Slurm for this test alone, first on PATH. It takes more lines for slurm.conf."""
    with ExitStack() as stack:
        yield lambda *settings: _use(stack.enter_context(Slurm(SMALL_ARRAYS, *settings)), monkeypatch)
