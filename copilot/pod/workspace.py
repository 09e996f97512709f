"""One attempt's folder in the volume that the copilot shares with the wrappers."""

import os
import shlex
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from copilot.formats.records import Span
from copilot.job.checkpoints import PackedCheckpoint
from copilot.job.failures import TAIL_BYTES
from copilot.pod.plan import PodPlan


class Workspace:
    def __init__(self, plan: PodPlan, uid: str | None, index: int, attempt: int) -> None:
        self.index, self.attempt = index, attempt
        self.folder = Path(plan.folder, str(index))
        self.inputs, self.outputs = self.folder / "inputs", self.folder / "outputs"
        self.span: Span | None = None
        self.checkpoint = PackedCheckpoint(plan.prefix, uid, index, attempt, str(self.folder))
        """The copilot packs it, as the task's container may be dead. The wrapper unpacks it, to own it."""
        self._containers, self._has_outputs = plan.containers, bool(plan.outputs)

    def write_orders(self, argv: Sequence[str], output_folders: Iterable[str]) -> None:
        """Write what each wrapper reads before it runs its command, and make the pipes for its output."""
        variables = {
            "ARRAYNODE_INPUTS": self.inputs,
            "ARRAYNODE_OUTPUTS": self.outputs,
            "ARRAYNODE_INDEX": self.index,
            "ARRAYNODE_ATTEMPT": self.attempt,
            "FLYTE_K8S_ARRAY_INDEX": self.index,
        }
        export = shlex.join(["export", *(f"{name}={value}" for name, value in variables.items())])
        # The task must own these, or `cp -a` and `tar` would fail to set their times and modes.
        owned = [self.checkpoint.folder, self.outputs, *(self.outputs / name for name in output_folders)]
        folders = shlex.join(map(str, owned))
        for container in self._containers:
            lines = [export, f'(umask 0; exec "$_an_box" mkdir -p {folders})']
            if self._has_outputs:
                lines.append("_an_result=outputs")
            elif container == self._containers[0]:
                lines.append("_an_result=stdout")
            if container == self._containers[0]:
                lines += [*self._checkpoint_orders(), shlex.join(["set", "--", *argv])]
            (self.folder / f"{container}.sh").write_bytes(os.fsencode("\n".join(lines) + "\n"))
            for stream in ("stdout", "stderr"):
                # The wrapper's umask might keep us from reading a log that it made itself.
                self.log(stream, container).touch()
                os.mkfifo(f"{self.log(stream, container)}.pipe")

    def _checkpoint_orders(self) -> Iterator[str]:
        yield f"export ARRAYNODE_CHECKPOINT={shlex.quote(self.checkpoint.folder)}"
        if self.checkpoint.is_stored:
            yield f"unpack_checkpoint {shlex.quote(str(self.checkpoint.fetched))}"

    def log(self, stream: str, container: str | None = None) -> Path:
        """By default, the task's."""
        return self.folder / f"{container or self._containers[0]}.{stream}"

    def error_tail(self, container: str | None = None) -> str:
        with open(self.log("stderr", container), "rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - TAIL_BYTES))
            return log.read(TAIL_BYTES).decode(errors="replace").strip()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
