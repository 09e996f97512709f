"""A pod with no copilot: small values travel as annotations, which Kubernetes shows as files."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from arraynode.core.task import Task
from arraynode.executors.kubernetes.names import DOMAIN
from arraynode.executors.kubernetes.template import Json, Template, mount, set_command, set_variables
from copilot.command.placeholders import Command
from copilot.formats.types import COLLECTIONS, ValueType
from copilot.formats.values import checked, to_text
from copilot.pod.plan import SHARED_FOLDER

MAX_BYTES = 32 << 10
MAX_FILES = 100

_INPUTS, _OUTPUTS = f"{SHARED_FOLDER}/inputs", f"{SHARED_FOLDER}/outputs"
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def input_files(values: Mapping[str, Any], types: Mapping[str, ValueType]) -> dict[str, str] | None:
    """The text of each file in the inputs folder, by path. None if these values cannot travel in a pod."""
    files, size = {}, 0
    for name, value in values.items():
        for path, text in _files(name, checked(value, types[name]), types[name]):
            if text is None or _NOT_TEXT.search(path + text):
                return None
            files[path] = text
            size += len(text.encode())
            if size > MAX_BYTES or len(files) > MAX_FILES:
                return None
    return files


def run_without_copilot(
    pod: Template, task: Task, index: int, row: Mapping[str, Any], files: Mapping[str, str]
) -> None:
    set_command(
        pod.task, Command(task.command, task.signature).render(row, index=index, outputs_dir=_OUTPUTS)
    )
    items = []
    for number, (path, text) in enumerate(files.items()):
        pod.annotations[key := f"{DOMAIN}/input-{number}"] = text
        items.append({"path": path, "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}})
    _add_folder(pod, "inputs", _INPUTS, {"downwardAPI": {"items": items}})
    # No output is declared, so this is only scratch space, and only for a command that asks for it.
    if any("ARRAYNODE_OUTPUTS" in word for word in task.command):
        _add_folder(pod, "outputs", _OUTPUTS, {"emptyDir": {}})


def _files(path: str, value: Any, type: ValueType) -> Iterator[tuple[str, str | None]]:
    """Yield each file's path and text. The text is None for an empty folder, which the volume cannot hold."""
    if value is None and type.kind == "optional":
        return
    if type.required.kind not in COLLECTIONS:
        yield path, to_text(value, type)
        return
    elements = value.items() if isinstance(value, dict) else enumerate(value)
    is_empty = True
    for key, element in elements:
        for file in _files(f"{path}/{key}", element, type.required.element):
            is_empty = False
            yield file
    if is_empty:
        yield path, None


def _add_folder(pod: Template, role: str, path: str, source: Json) -> None:
    pod.spec.setdefault("volumes", []).append({"name": f"arraynode-{role}", **source})
    for container in (pod.task, *pod.companions):
        mount(container, f"arraynode-{role}", path)
        set_variables(container, {f"ARRAYNODE_{role.upper()}": path})
