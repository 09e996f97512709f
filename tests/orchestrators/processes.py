"""The servers and workers that a test of an orchestrator starts."""

import socket
import subprocess
from contextlib import contextmanager, suppress

import psutil


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command, folder, env, log="log"):
    """Run a program with `folder` as its whole disk, and kill it with its descendants at the end."""
    folder.mkdir(exist_ok=True)
    env = {**env, "HOME": str(folder), "TMPDIR": str(folder)}
    with open(folder / log, "a") as output:
        process = psutil.Popen(command, cwd=folder, env=env, stdout=output, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        family = [process, *process.children(recursive=True)] if process.poll() is None else []
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        print(f"The end of {folder / log}:\n{(folder / log).read_text()[-4000:]}")
