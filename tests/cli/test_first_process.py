"""SIGTERM while a command that is process 1 of its container is still starting."""

import subprocess
import sys

import pytest

# It sends the signal at the moment when a module is first imported, and then runs the command.
SIGNALLED = """
import os, runpy, signal, sys
_, module, package, *arguments = sys.argv
assert os.getpid() == 1
sys.addaudithook(lambda event, of: event == "import" and of[0] == module and os.kill(1, signal.SIGTERM))
sys.argv[1:] = arguments
runpy.run_module(package, run_name="__main__")
"""


def exit_code_when_signalled_at(module, *command):
    first = ["unshare", "--user", "--map-current-user", "--pid", "--fork", "--kill-child"]
    done = subprocess.run([*first, sys.executable, "-c", SIGNALLED, module, *command], timeout=60)
    return done.returncode


@pytest.mark.parametrize("module", ["click", "kubernetes"])
def test_the_controller_exits_and_takes_no_lease(cluster, module):
    flags = f"controller --namespace {cluster.namespace} --address 127.0.0.1 --port 0"
    assert exit_code_when_signalled_at(module, "arraynode", *flags.split()) == 143
    assert cluster.kubectl("get", "leases", "--output=name") == ""


@pytest.mark.parametrize("module", ["click", "copilot.pod.batch"])
def test_the_copilot_exits(module):
    assert exit_code_when_signalled_at(module, "copilot", "pod", "a plan") == 143
