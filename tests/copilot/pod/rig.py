"""A pod's containers as local processes, on a real busybox and a local prefix."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import attrs

from arraynode.storage.records.archive import Archive
from copilot.formats.records import read_record
from copilot.formats.table import write_table
from copilot.formats.types import Signature
from copilot.pod.launch import setup_command, wrapper_command
from copilot.pod.plan import PodPlan
from tests.waiting import until


class Rig:
    def __init__(self, folder, busybox):
        self.folder, self.busybox = folder, busybox
        self.prefix = str(folder / "data")
        self.processes = []
        (folder / "cgroup/memory").mkdir(parents=True)

    def set_up(self, command, items=("a",), *, type="str", outputs=None, **settings):
        write_table(self.prefix, Signature.parse({"item": type}, {}).inputs, {}, [{"item": x} for x in items])
        plan = PodPlan(
            prefix=self.prefix,
            command=["sh", "-c", command] if isinstance(command, str) else command,
            outputs=outputs or {},
            attempts=[(index, 0) for index in range(len(items))],
            containers=["task"],
            start_seconds=120,
            grace_seconds=60,
            folder=str(self.folder / "shared"),
        )
        self.plan = attrs.evolve(plan, **settings)
        # Each pod has a new volume.
        shutil.rmtree(self.plan.folder, ignore_errors=True)
        os.mkdir(self.plan.folder)
        subprocess.run(setup_command(self.plan, self.busybox), check=True)

    def wrapper(self, name="task", *command, **variables):
        argv = [*wrapper_command(self.plan, name, str(self.folder / "cgroup")), *command]
        return self._start(name, argv, variables)

    def copilot(self, **variables):
        argv = [Path(sys.executable).with_name("arraynode-copilot"), "pod", self.plan.encode()]
        return self._start("copilot", [*argv, "--message-file", "message"], variables)

    def run(self, *arguments, **settings):
        """Return the exit codes of the task's container and the copilot."""
        self.set_up(*arguments, **settings)
        wrapper, copilot = self.wrapper(), self.copilot()
        return wrapper.wait(), copilot.wait()

    def record(self, index=0, attempt=0):
        return read_record(self.prefix, index, attempt)

    def stored_log(self, stream, index=0):
        with Archive(self.prefix) as archive:
            return b"".join(archive.log(index, 0, stream)).decode(errors="replace") or None

    def text(self, name):
        return (self.folder / name).read_text()

    def wait_for(self, name):
        until((self.folder / name).exists)

    def close(self):
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _start(self, name, argv, variables):
        with open(self.folder / f"{name}.log", "wb") as log:
            process = subprocess.Popen(
                argv,
                cwd=self.folder,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.processes.append(process)
        return process
