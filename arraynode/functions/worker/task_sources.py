"""Writes down, for the copilot, what each call of a resident was made from."""

import json
import os
from collections.abc import Mapping
from typing import Any

from arraynode.functions.worker.named_files import paths_in
from arraynode.functions.worker.settings import Watching
from arraynode.functions.worker.typed_call import CallShape
from arraynode.functions.worker.watcher import SourceWatcher
from copilot.sources.observer import Stamps
from copilot.sources.stamps import UNKNOWN, Stamp

MOST_SOURCES = 200
"""A record holds this many shared sources, and as many of the item's own."""


class TaskSources:
    """Watches a resident's sources, except on a pod, whose files a host cannot see."""

    def __init__(self, shape: CallShape, program: str, folder: str, home: str, *, is_on_pod: bool) -> None:
        self._shape, self._file, self._written = shape, f"{folder}/made-from", ""
        ours = os.path.dirname(folder), os.path.dirname(program)
        self._watcher = None if is_on_pod else SourceWatcher(Watching(ours, home))
        if self._watcher:
            self._watcher.start()

    def note_loaded(self) -> None:
        """The function's digest covers the code that is loaded until now. Later code counts as files."""
        if self._watcher:
            self._watcher.on_load = self._watcher.note_code_as_file

    def begin_call(self, arguments: dict[str, Any], variables: Mapping[str, str]) -> None:
        """Begin to watch a call. The host stamps the inputs that name files or folders, so skip those."""
        if self._watcher:
            paths = [name for name, kind in self._shape.inputs.items() if "file" in kind or "dir" in kind]
            typed = [each for name, each in arguments.items() if name in paths]
            texts = [each for each in arguments.values() if isinstance(each, str) and os.path.isfile(each)]
            ours = variables["ARRAYNODE_OUTPUTS"], variables["ARRAYNODE_CHECKPOINT"]
            self._watcher.begin_call(list(arguments.values()), [*ours, *map(str, paths_in(typed)), *texts])

    def end_call(self) -> None:
        if watcher := self._watcher:
            own, index = watcher.end_call(), {"index": Stamp("", "")} if watcher.has_read_index else {}
            if (text := json.dumps([_bounded(watcher.shared) | index, _bounded(own)])) != self._written:
                with open(self._file, "w") as file:
                    file.write(text)
                self._written = text


def _bounded(stamps: Stamps) -> dict[str, Stamp]:
    """A result with more sources than its record can hold is always stale."""
    return dict(stamps) if len(stamps) <= MOST_SOURCES else {f"one of over {MOST_SOURCES} sources": UNKNOWN}
