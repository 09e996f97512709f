"""Turns a task template into a Task that runs launch.sh, with the container's command as arguments."""

import re
import shlex
from collections.abc import Iterator

from attrs import frozen
from flyteidl.core.tasks_pb2 import TaskTemplate

from arraynode.core.task import Task
from arraynode.flyte.columns import MARK, LiteralColumns, encoded
from arraynode.flyte.slicing import Slices
from arraynode.storage.results.flyte_literals import value_type
from copilot.command.placeholders import Command
from copilot.pod.launch import script
from copilot.pod.plan import SHARED_FOLDER

LITERALS = "outputs"
"""The output that takes outputs.pb. Every task has this output, so its path locates the attempt's folders."""

_OUTPUTS = "{{outputs." + LITERALS + ".parent}}"
_INPUTS = "{{outputs." + LITERALS + ".parent.parent}}/inputs"
_BUSYBOX = f"{SHARED_FOLDER}/busybox"
_TEMPLATE = r"\{\{\s*[.$](?P<name>[^{}\s]+)\s*\}\}"
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_PLAIN = re.compile(r"[\w./:+-]+")


@frozen(kw_only=True)
class Setting:
    """Where and under which name a map runs."""

    name: str
    raw_prefix: str
    in_pods: bool
    namespace: str


def is_raw(template: TaskTemplate) -> bool:
    return bool(template.container.data_config.enabled)


def fixed_paths(template: TaskTemplate) -> tuple[str, str]:
    """Return the folders in which a raw container finds its inputs and leaves its outputs."""
    config = template.container.data_config
    return (
        config.input_path.rstrip("/") or "/var/flyte/inputs",
        config.output_path.rstrip("/") or "/var/flyte/outputs",
    )


def translate(template: TaskTemplate, slices: Slices, setting: Setting) -> tuple[Task, LiteralColumns]:
    columns = LiteralColumns(slices)
    templates = _Templates(template, columns, setting)
    words = [templates.fill(word) for word in (*template.container.command, *template.container.args)]
    columns.add_text("settings", "\n".join(_settings(template, slices, columns, setting)))
    shell = [_BUSYBOX, "sh"] if setting.in_pods else ["/bin/sh"]
    task = Task(
        command=[*shell, "-c", script("launch.sh", "arraynode.flyte"), "flyte", *words],
        inputs=columns.types,
        outputs=_outputs(template),
        constants=columns.constants,
    )
    # Check the command by itself: behind the launcher, a value that is read as code would go unnoticed.
    Command(words, task.signature)
    return task, columns


def _outputs(template: TaskTemplate) -> dict[str, str]:
    variables = template.interface.outputs.variables
    if not is_raw(template):
        return {LITERALS: "file" if variables else "optional[file]"}
    outputs = {LITERALS: "optional[file]"}
    for name, variable in sorted(variables.items()):
        try:
            outputs[name] = str(value_type(variable.type))
        except ValueError as error:
            raise ValueError(f"the output {name!r}: {error}") from None
    return outputs


def _settings(
    template: TaskTemplate, slices: Slices, columns: LiteralColumns, setting: Setting
) -> Iterator[str]:
    """Yield the lines of shell that launch.sh starts with."""
    own = {
        "raw": setting.raw_prefix,
        "is_map_task": "yes" if slices.is_map_task else "",
        "file_lists": " ".join(columns.add_files()) if is_raw(template) else "",
    }
    if setting.in_pods:
        own["box"] = _BUSYBOX
        if is_raw(template):
            own["inputs"], own["outputs"] = fixed_paths(template)
    yield from (f"_fl_{name}={shlex.quote(text)}" for name, text in own.items())
    for name, text in _variables(template, setting).items():
        if not _VARIABLE.fullmatch(name) or "\0" in text:
            raise ValueError(f"the task's environment variable {name!r:.60} cannot be set by a shell")
        yield f"export {name}={shlex.quote(text)}"


def _variables(template: TaskTemplate, setting: Setting) -> dict[str, str]:
    task = template.id
    identity = {
        "EXECUTION_ID": setting.name,
        "EXECUTION_PROJECT": task.project,
        "EXECUTION_DOMAIN": task.domain,
        "EXECUTION_WORKFLOW": f"{task.project}:{task.domain}:{setting.name}",
        "TASK_PROJECT": task.project,
        "TASK_DOMAIN": task.domain,
        "TASK_NAME": task.name,
        "TASK_VERSION": task.version,
    }
    own = {pair.key: pair.value for pair in template.container.env}
    return own | {f"FLYTE_INTERNAL_{name}": text for name, text in identity.items()}


class _Templates:
    """Turns Flyte's command templates into our placeholders."""

    def __init__(self, template: TaskTemplate, columns: LiteralColumns, setting: Setting) -> None:
        self._template, self._columns, self._setting = template, columns, setting
        self._inputs, self._outputs = f"{_INPUTS}/flyte", _OUTPUTS
        self._moved: dict[str, str] = {}
        if is_raw(template) and setting.in_pods:
            self._inputs, self._outputs = fixed_paths(template)
        elif is_raw(template):
            self._moved = dict(zip(fixed_paths(template), (self._inputs, self._outputs), strict=True))
        paths = "|".join(map(re.escape, sorted(self._moved, key=len, reverse=True))) or "(?!)"
        # A path may follow a short option, as in -o/var/outputs/x, but not another path.
        starts = r"(?:(?<![\w./-])|(?<=(?<!\S)-\w)|(?<=:-)|(?<=file://))"
        self._pattern = re.compile(rf"{_TEMPLATE}|{starts}(?P<path>{paths})(?![\w.-])|\{{\{{")

    def fill(self, word: str) -> str:
        return self._pattern.sub(self._filling, word)

    def _filling(self, found: re.Match[str]) -> str:
        if found["path"]:
            return self._moved[found["path"]]
        name = found["name"] or ""
        if name.lower().startswith("inputs."):
            return self._columns.add_argument(name.partition(".")[2])
        if name.lower() == "prevcheckpointprefix":
            if found[0] != found.string and not _PLAIN.fullmatch(self._setting.raw_prefix):
                raise ValueError(f"{found[0]} is inside a word, so the raw prefix must need no quoting")
            return f"{MARK}previous@"
        return self._place(name.lower()) or found[0].replace("{{", "{{{{")

    def _place(self, name: str) -> str | None:
        attempt, add_text = f"{MARK}attempt@", self._columns.add_text
        match name:
            case "rawoutputdataprefix":
                return add_text("raw", self._setting.raw_prefix) + "/{{index}}/" + attempt
            case "checkpointoutputprefix":
                return f"{self._place('rawoutputdataprefix')}/_flytecheckpoints"
            case "perretryuniquekey":
                key = re.sub("[^A-Za-z0-9]", "_", self._setting.name)
                return f"{key if key[0].isalpha() else 'a' + key}_n{{{{index}}}}_{attempt}"
            case "tasktemplatepath":
                add_text("template", encoded(self._template))
                return f"{_INPUTS}/task.pb"
            case "namespace":
                return add_text("namespace", self._setting.namespace)
        places = {
            "input": f"{self._inputs}/inputs.pb",
            "inputprefix": self._inputs,
            "outputprefix": self._outputs,
        }
        return places.get(name)
