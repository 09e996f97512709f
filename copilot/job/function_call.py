"""An attempt whose task is a function: its arguments, and its call in the slot's resident."""

import errno
import hashlib
import json
import os
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from copilot import storage
from copilot.formats import layout
from copilot.formats.records import Span
from copilot.formats.values import map_files
from copilot.job import failures, scratch
from copilot.job.control import JobControl, Stopped
from copilot.job.download import own_name
from copilot.job.failures import Failure, blame
from copilot.job.process import follow_in_time
from copilot.job.resident import Resident
from copilot.job.steps import Steps
from copilot.job.workplace import Execution, Workplace
from copilot.sources.observer import MadeFrom

_CAUSE_LENGTH = 200
_KILLED = {code for each in (signal.SIGKILL, signal.SIGTERM) for code in (-each, 128 + each)}
"""The exit codes that say nothing about the function. A pod's wrapper gives a signal as a shell does."""


class FunctionCall:
    """Takes the place of the command in an `Execution`, whose folders and logs it uses."""

    def __init__(
        self,
        place: Workplace,
        execution: Execution,
        control: JobControl,
        steps: Steps,
        index: int,
        number: int,
    ) -> None:
        assert steps.function is not None
        self._place, self._execution, self._control, self._steps = place, execution, control, steps
        self._function, self._index, self._number = steps.function, index, number
        self._request = f"{execution.inputs}/call.json"
        self.made_from: MadeFrom | None = None
        """What the resident saw the call use, once the call has returned."""

    def prepare(self, row: Mapping[str, Any]) -> None:
        """Fetch the function and the item's files, and write down the call."""
        place, execution = self._place, self._execution
        os.makedirs(execution.inputs, exist_ok=True)
        with blame(failures.of_function_files), place.fetching_function:
            self._files = self._fetch(
                place.folder, layout.function_folder(place.prefix, self._function), "dir"
            )
        with blame(failures.of_input):
            arguments = self._arguments(row)
        variables = {
            "ARRAYNODE_INDEX": str(self._index),
            "ARRAYNODE_ATTEMPT": str(self._number),
            "ARRAYNODE_OUTPUTS": execution.outputs,
            "ARRAYNODE_CHECKPOINT": execution.checkpoint.folder,
        }
        with open(self._request, "w") as file:
            file.write(json.dumps({"arguments": arguments, "variables": variables}))

    def run(self) -> int:
        """Make the call, as `Execution.run` would. End a resident that is not set up or has not answered."""
        execution, control = self._execution, self._control
        resident, is_set_up = self._take_resident()
        resident.logs, started_at = (execution.stdout, execution.stderr), time.time()
        meter = resident.process.meter()  # A resident that is never set up gets no sample.
        try:
            execution.note_call()
            while not (is_set_up or _is_over(resident) or control.is_stopped):
                resident.follow(control)
            if (is_set_up := is_set_up or resident.answer == "") and not control.is_stopped:
                control.note_running(self._index, started_at := time.time())
                meter = resident.process.meter()
                resident.ask(self._request)
                follow, is_over = partial(resident.follow, control), partial(_is_over, resident)
                follow_in_time(meter.during(follow), is_over, control, resident.logs, execution.show)
                self.made_from = resident.made_from() if resident.answer == "" else None
            if is_late := not _is_over(resident):
                resident.process.terminate()
        finally:
            execution.span = meter.of_call(Span.since(started_at), *resident.take_usage())
            control.note_not_running()
            if is_set_up and resident.answer is not None and resident.process.exit_code is None:
                self._place.residents[control.slot] = resident
            else:
                resident.close()
            resident.logs = ()
            execution.stdout.close()
            execution.stderr.close()
        if control.is_stopped:
            raise Stopped
        if is_late:
            raise failures.of_timeout(control.timeout_seconds() or 0, execution.stderr.tail)
        return self._exit_code(resident.answer, resident.process.exit_code or 0, is_set_up)

    def _take_resident(self) -> tuple[Resident, bool]:
        """Return the slot's resident or a new one, and whether it is set up."""
        place, control = self._place, self._control
        if resident := place.residents.get(control.slot):
            resident.follow(control, 0)
            if resident.function == self._function and resident.process.exit_code is None:
                return place.residents.pop(control.slot), True
            place.dismiss_residents(control, [control.slot])
        if control.is_stopped:
            raise Stopped
        # With -u neither Python nor C holds back what a call has printed.
        arguments = ["-u", f"{self._files}/{layout.PROGRAM_FILE}"]
        spawn = partial(self._execution.spawn_python, arguments)
        return control.retry(partial(Resident, self._function, place.folder, spawn)), False

    def _exit_code(self, answer: str | None, code: int, is_set_up: bool) -> int:
        tail = self._execution.stderr.tail
        if answer == "" or self._control.was_killed_for_memory() or (answer is None and code in _KILLED):
            return 0 if answer == "" else code
        if not is_set_up:
            last_words = tail.rpartition("\n")[2] or failures.of_exit(code or 1, "").record.cause
            cause = answer or f"the function cannot be loaded: {last_words}"
            raise Failure("fatal", cause[:_CAUSE_LENGTH], tail)
        if answer or not code:
            raise Failure("user", answer or "the function ended its process", tail)
        return code

    def _arguments(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return the row with local paths. A slot keeps a shared file for as long as its items name it."""
        table, kept = self._steps.table, f"{self._place.folder}/kept-{self._control.slot}"
        immutable, wanted = layout.function_folder(self._place.prefix, ""), set()

        def fetch(name: str, url: str, kind: str) -> str:
            is_shared = name in table.constants or url.startswith(immutable)
            return self._fetch(kept if is_shared else self._execution.inputs, url, kind)

        for name, type in table.inputs.items():
            map_files(row[name], type, lambda url, _: wanted.add(_folder_name(url)))
        with suppress(FileNotFoundError):
            for name in set(os.listdir(kept)) - wanted:
                scratch.remove(f"{kept}/{name}")
        return {name: map_files(row[name], type, partial(fetch, name)) for name, type in table.inputs.items()}

    def _fetch(self, root: str, url: str, kind: str) -> str:
        """Return the path at which the task sees a file or dir. A copy that `root` has is not made again."""
        if (link_from := self._execution.link_from) and storage.is_local(url):
            if not storage.exists(path := os.path.join(link_from, storage.local_path(url))):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
            return path
        folder, name = f"{root}/{_folder_name(url)}", own_name(url) or kind
        if not os.path.isdir(folder):
            scratch.remove(draft := f"{folder}.draft")
            os.makedirs(draft)
            (storage.get if kind == "file" else storage.get_folder)(url, f"{draft}/{name}")
            os.rename(draft, folder)
        return f"{folder}/{name}"


def _is_over(resident: Resident) -> bool:
    return resident.answer is not None or resident.process.exit_code is not None


def _folder_name(url: str) -> str:
    return hashlib.sha256(os.fsencode(url)).hexdigest()[:32]
