"""A user's pod template, checked, and the edits that turn its containers into a job's."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import frozen

from arraynode.executors.kubernetes.names import DOMAIN

PRIMARY_ANNOTATION = "primary_container_name"
COPILOT, SETUP = "arraynode-copilot", "arraynode-setup"
COPILOT_CONTAINERS = frozenset({COPILOT, SETUP})

Json = dict[str, Any]

_TASK = "task"
_ONLY_REQUESTED = ("cpu", "ephemeral-storage")
_POD_SHAPE: Json = {
    "containers": [{}],
    "initContainers": [{}],
    "volumes": [{}],
    "tolerations": [{}],
    "nodeSelector": {},
    "securityContext": {},
}
_CONTAINER_SHAPE: Json = {
    "command": [""],
    "args": [""],
    "env": [{}],
    "envFrom": [{}],
    "volumeMounts": [{}],
    "resources": {},
    "securityContext": {},
}


@frozen
class Template:
    """A private copy of a template, for one pod to be built in. The containers are parts of `spec`."""

    labels: Json
    annotations: Json
    spec: Json
    task: Json
    overrides: Mapping[str, Json]
    """What the template says of our own containers, by name. Those are not in `spec`."""

    @property
    def users_containers(self) -> list[Json]:
        return [*self.spec.get("initContainers", ()), *self.spec["containers"]]

    @property
    def companions(self) -> list[Json]:
        """The containers that must succeed as well as the task's."""
        if PRIMARY_ANNOTATION in self.annotations:
            return []
        return [each for each in self.spec["containers"] if each is not self.task]


def read_template(template: Mapping[str, Any] | None) -> Template:
    """Return a checked copy, or raise ValueError if we cannot build on it. The API server judges the rest."""
    document = _shaped(copy.deepcopy(dict(template or {})), {"metadata": {}, "spec": {}}, "")
    if unknown := sorted(document.keys() - {"apiVersion", "kind", "metadata", "spec"}):
        raise _bad(f"it has {unknown[0]!r} at the top, where only metadata and spec belong")
    metadata = _shaped(document.get("metadata", {}), {"labels": {}, "annotations": {}}, "metadata.")
    spec = _shaped(document.get("spec", {}), _POD_SHAPE, "spec.")
    overrides = _take_our_containers(spec)
    # A template that was saved from one of our pods must not pass on what was true of that pod.
    given = metadata.get("annotations", {})
    annotations = {key: text for key, text in given.items() if not str(key).startswith(f"{DOMAIN}/")}
    task = _find_task(spec["containers"], annotations.get(PRIMARY_ANNOTATION))
    return Template(metadata.get("labels", {}), annotations, spec, task, overrides)


def literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` in commands and variables, and reads `$$` as `$`."""
    return text.replace("$", "$$")


def set_command(container: Json, argv: Sequence[str]) -> None:
    container["command"] = [literal(word) for word in argv]
    container.pop("args", None)


def set_variables(container: Json, variables: Mapping[str, str]) -> None:
    _set_env(container, [{"name": name, "value": literal(str(text))} for name, text in variables.items()])


def add_secret(container: Json, secret: str) -> None:
    """Add a Secret's keys as variables: all of them for `NAME`, or one for `VARIABLE=NAME/KEY`."""
    variable, equals, source = secret.rpartition("=")
    name, slash, key = source.partition("/")
    if name and not (equals or slash):
        container.setdefault("envFrom", []).append({"secretRef": {"name": name}})
    elif variable and name and key:
        _set_env(container, [{"name": variable, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}}])
    else:
        # The message leaves the text out: someone may have given the secret's value by mistake.
        raise ValueError("a secret must be given as NAME or VARIABLE=NAME/KEY")


def set_resources(container: Json, amounts: Mapping[str, str]) -> None:
    """Each amount is a request. Memory and devices, such as GPUs, are limited to it."""
    for name, amount in amounts.items():
        resources = container.setdefault("resources", {})
        resources.setdefault("requests", {})[name] = amount
        # A lower limit left over from the template would make the pod invalid.
        if name not in _ONLY_REQUESTED or name in resources.get("limits", {}):
            resources.setdefault("limits", {})[name] = amount


def mount(container: Json, volume: str, path: str) -> None:
    container.setdefault("volumeMounts", []).append({"name": volume, "mountPath": path})


def _set_env(container: Json, entries: list[Json]) -> None:
    # Our variables come first, so that the template's variables can refer to them.
    names = {entry["name"] for entry in entries}
    if entries:
        container["env"] = entries + [
            each for each in container.get("env", ()) if each.get("name") not in names
        ]


def _take_our_containers(spec: Json) -> dict[str, Json]:
    named: dict[str, Json] = {}
    for group in ("initContainers", "containers"):
        for container in spec.get(group, ()):
            name = container.get("name")
            if not (name and isinstance(name, str)):
                raise _bad(f"one of spec.{group} has no name")
            if name in named:
                raise _bad(f"two containers are called {name!r}")
            named[name] = _shaped(container, _CONTAINER_SHAPE, f"container {name!r}: ")
            _shaped(container.get("resources", {}), {"requests": {}, "limits": {}}, f"container {name!r}: ")
        spec[group] = [each for each in spec.get(group, ()) if each["name"] not in COPILOT_CONTAINERS]
    if not spec["initContainers"]:
        del spec["initContainers"]
    return {name: named[name] for name in COPILOT_CONTAINERS & named.keys()}


def _find_task(containers: list[Json], primary: object) -> Json:
    """The container that runs the map's command. It is added if the template has only others."""
    by_name = {each["name"]: each for each in containers}
    name = _TASK if primary is None else str(primary)
    if name in by_name:
        return by_name[name]
    if primary is not None and containers:
        raise _bad(f"{PRIMARY_ANNOTATION} is {primary!r}, but its containers are {', '.join(by_name)}")
    idle = [each for each in containers if not (each.get("command") or each.get("args"))]
    if len(idle) > 1:
        raise _bad(
            f"the task could run in {idle[0]['name']!r} or {idle[1]['name']!r}: "
            f"name its container in the annotation {PRIMARY_ANNOTATION}, or call it {_TASK!r}"
        )
    if idle:
        return idle[0]
    containers.append({"name": name})
    return containers[-1]


def _shaped(document: Json, shape: Json, place: str) -> Json:
    """Check the fields that `shape` has an example of. A field that YAML left empty is dropped."""
    for key, example in shape.items():
        value = document.get(key)
        if value is None:
            document.pop(key, None)
        elif isinstance(example, dict):
            if not isinstance(value, dict):
                raise _bad(f"{place}{key} must be a mapping")
        elif not (isinstance(value, list) and all(isinstance(each, type(example[0])) for each in value)):
            raise _bad(f"{place}{key} must be a list of {'strings' if example == [''] else 'mappings'}")
    return document


def _bad(reason: str) -> ValueError:
    return ValueError(f"the pod template is invalid: {reason}")
