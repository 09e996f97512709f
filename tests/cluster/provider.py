"""Finds or starts the cluster that tests and benchmarks run on.

ARRAYNODE_TEST_CLUSTER chooses it. Unset: one is started for this run. `running`: the one that
`testcluster up` started. Anything else is the path of a TOML file that describes a cluster of your own.
ARRAYNODE_TEST_IMAGE names an OCI archive, which the first two then use as the copilot's image.
"""

import ctypes
import fcntl
import json
import os
import subprocess
import sysconfig
import threading
import tomllib
from pathlib import Path

import attrs

SETTING = "ARRAYNODE_TEST_CLUSTER"
HERE = Path(__file__).parent
HOME = Path(os.environ.get("TESTCLUSTER_HOME") or Path.home() / ".cache/arraynode-testcluster").absolute()
CLONE_NEWNET = 0x40000000


class NoCluster(Exception):
    """This machine cannot start a cluster, and was not pointed at one."""


@attrs.frozen
class Access:
    """What a client needs: its environment variables, and images that the nodes have."""

    environment: dict
    busybox_image: str
    copilot_image: str


class Provider:
    """The cluster of one run, which all processes that name the same owner share."""

    def __init__(self, owner_pid):
        self.owner_pid = owner_pid
        self.choice = os.environ.get(SETTING, "")
        self.own_state = HOME / f"state-{owner_pid}"

    def connect(self):
        """Return the cluster's `Access`. Call this before any thread that will use the network is started."""
        if self.choice not in ("", "running"):
            return described_in(Path(self.choice))
        if not self.choice:
            self._start_once()
        settings = json.loads(self._run("testcluster", "settings"))
        if archive := os.environ.get("ARRAYNODE_TEST_IMAGE"):
            copilot_image = self._run("testcluster", "load", archive)
        else:
            copilot_image = self._run("copilot-image", sysconfig.get_python_version())
        enter_network(settings["network"])
        return Access(settings["environment"], "localhost/busybox:test", copilot_image)

    def close(self):
        if self.own_state.exists():
            self._run("testcluster", "down")

    def _start_once(self):
        try:
            self._run("testcluster", "check")
        except RuntimeError as lack:
            raise NoCluster(
                f"{lack}, and {SETTING} names no other cluster (see docs/CONTRIBUTING.md)"
            ) from None
        self.own_state.parent.mkdir(parents=True, exist_ok=True)
        with open(self.own_state.with_name("start.lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self.own_state.exists():
                self._run("testcluster", "up", str(self.owner_pid))

    def _run(self, script, *arguments):
        state = {} if self.choice else {"TESTCLUSTER_STATE": str(self.own_state)}
        done = subprocess.run(
            ["bash", HERE / script, *arguments], env=os.environ | state, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(done.stderr.strip() or f"{script} exited with {done.returncode}")
        return done.stdout.strip()


def enter_network(path):
    """Move this thread, and the threads and processes that it goes on to start, into a network namespace."""
    if any(thread.name == "fsspecIO" for thread in threading.enumerate()):
        raise RuntimeError("fsspec was used too early: its thread would stay outside the cluster's network")
    with open(path) as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)


def described_in(path):
    try:
        given = tomllib.loads(path.read_text())
        environment = {
            "KUBECONFIG": str((path.parent / Path(given["kubeconfig"]).expanduser()).absolute()),
            "AWS_ENDPOINT_URL": given["s3_endpoint"],
            "AWS_ACCESS_KEY_ID": given["s3_access_key"],
            "AWS_SECRET_ACCESS_KEY": given["s3_secret_key"],
            "AWS_DEFAULT_REGION": given.get("s3_region", "us-east-1"),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        return Access(environment, given["busybox_image"], given["copilot_image"])
    except KeyError as key:
        raise RuntimeError(f"{SETTING}: {path} does not set {key}") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise RuntimeError(f"{SETTING}: cannot read {path}: {error}") from None
