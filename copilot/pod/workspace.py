"""One attempt's folder in the volume that the copilot shares with the wrappers."""

import os
import shlex
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from copilot.formats.output_files import open_to_all
from copilot.job.checkpoints import PackedCheckpoint
from copilot.job.scratch import is_empty
from copilot.pod.plan import PodPlan

STREAMS = ("stdout", "stderr")


class WrappedCheckpoint(PackedCheckpoint):
    """A checkpoint that the copilot packs, as the task may be dead, and the wrapper unpacks, to own it."""

    may_exist = True
    is_in_use = False
    """Whether the task may still be running, so that the files may not agree with each other."""

    def restore(self) -> None:
        if self.may_exist:
            self.fetch()

    def save(self) -> None:
        if not self.is_in_use:
            super().save()


class UnpackedCheckpoint(WrappedCheckpoint):
    """A function's checkpoint, which the copilot unpacks, since the wrapper takes no part in a call."""

    def restore(self) -> None:
        if self.may_exist:
            PackedCheckpoint.restore(self)
        os.makedirs(self.folder, exist_ok=True)
        open_to_all(self.folder)


class Workspace:
    def __init__(self, plan: PodPlan, folder: str, spare: "Workspace | None") -> None:
        """Make an attempt's folder, or rename a `spare`, which saves the wrapper a `mkdir` process."""
        self._plan, self.folder = plan, folder
        self.inputs, self.outputs = f"{folder}/inputs", f"{folder}/outputs"
        if spare:
            os.rename(spare.folder, folder)
            return
        os.mkdir(folder)
        for container in plan.containers:
            for stream in STREAMS:
                os.mkfifo(self.pipe(container, stream))

    def pipe(self, container: str, stream: str) -> str:
        return f"{self.folder}/{container}.{stream}"

    def clear_inputs(self) -> None:
        try:
            for name in os.listdir(self.inputs):
                os.unlink(f"{self.inputs}/{name}")
        except OSError:
            shutil.rmtree(self.inputs, ignore_errors=True)

    def write_orders(
        self,
        argv: Sequence[str],
        variables: Mapping[str, object],
        task_variables: Mapping[str, str],
        output_folders: Iterable[str],
        checkpoint: PackedCheckpoint,
    ) -> None:
        """Write what each container's slot reads before it runs its command."""
        shared = {"ARRAYNODE_INPUTS": self.inputs, "ARRAYNODE_OUTPUTS": self.outputs, **variables}
        owned = [checkpoint.folder, self.outputs, *(f"{self.outputs}/{name}" for name in output_folders)]
        for container in self._plan.containers:
            lines = [["export", *_assignments(shared)], ["make_folders", *owned]]
            if self._plan.outputs:
                lines.append(["_an_result=outputs"])
            elif container == self._plan.containers[0]:
                lines.append(["_an_result=stdout"])
            if container == self._plan.containers[0]:
                own = {"ARRAYNODE_CHECKPOINT": checkpoint.folder, **task_variables}
                lines.append(["give_variables", *_assignments(own)])
                if checkpoint.is_stored:
                    lines.append(["unpack_checkpoint", str(checkpoint.fetched)])
                lines.append(["set", "--", *argv])
            self._write_script(container, lines)

    def write_resident_orders(self, argv: Sequence[str], variables: Mapping[str, str]) -> None:
        own = _assignments({**variables, "ARRAYNODE_OUTPUTS": self.outputs})
        lines = [["give_variables", *own], ["name_kills_file"], ["set", "--", *argv]]
        self._write_script(self._plan.containers[0], lines)

    def _write_script(self, container: str, lines: Iterable[Sequence[str]]) -> None:
        # ext4 writes a file to disk at once if it was truncated, which a new file avoids.
        with suppress(FileNotFoundError):
            os.unlink(path := f"{self.folder}/{container}.sh")
        with open(path, "xb") as orders:
            orders.write(os.fsencode("".join(f"{shlex.join(words)}\n" for words in lines)))

    def mark(self, order: str) -> None:
        os.close(os.open(f"{self.folder}/{order}", os.O_WRONLY | os.O_CREAT, 0o666))

    def is_as_new(self) -> bool:
        """Clear the inputs, and tell whether the task has left nothing that the next one could see."""
        self.clear_inputs()
        # A task that runs as another user may have made folders there that the copilot cannot change.
        folders = self.inputs, self.outputs, f"{self.folder}/checkpoint"
        return all(map(is_empty, folders)) and os.access(self.inputs, os.W_OK)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _assignments(variables: Mapping[str, object]) -> list[str]:
    return [f"{name}={value}" for name, value in variables.items()]
