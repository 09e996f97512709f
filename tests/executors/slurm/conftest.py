import os
import shutil
from contextlib import ExitStack

import pytest

from arraynode import ArraySpec, Host, SlurmExecutor, Task


@pytest.fixture
def start(tmp_path):
    """Starts a map over a shell script, which runs in `tmp_path` unless the executor is told otherwise."""
    with ExitStack() as stack:

        def start(script, size=1, executor=None, **fields):
            settings = {"poll_seconds": 0.2, "cwd": tmp_path} | (executor or {})
            host = stack.enter_context(Host(stack.enter_context(SlurmExecutor(**settings))))
            task = Task(command=["sh", "-c", script], inputs={"n": "int"})
            fields = {"name": "map", "output_prefix": str(tmp_path / "out")} | fields
            return host.submit(ArraySpec(task=task, items={"n": range(size)}, **fields))

        yield start


@pytest.fixture
def wrap(tmp_path, monkeypatch):
    """Puts a script in front of one of Slurm's programs, which is `$real` to it."""

    def wrap(program, script):
        (path := tmp_path / "wrappers" / program).parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\nreal={shutil.which(program)}\ncd {tmp_path}\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("PATH", str(path.parent), prepend=os.pathsep)

    return wrap
