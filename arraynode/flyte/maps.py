"""Makes the spec that maps a Flyte task over its inputs, and gathers the outputs as Flyte expects."""

from collections.abc import Collection, Mapping
from typing import Any, Self

from flyteidl.core.literals_pb2 import Literal, LiteralMap
from flyteidl.core.tasks_pb2 import TaskTemplate
from flyteidl.core.types_pb2 import LiteralType

from arraynode.core.phases import MapPhase
from arraynode.core.pod import PodOptions
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.flyte.messages import Location, read_literals, read_template
from arraynode.flyte.pods import pod_options
from arraynode.flyte.slicing import slice_inputs
from arraynode.flyte.translation import LITERALS, Setting, fixed_paths, is_raw, translate
from arraynode.storage.records.archive import reading_result
from arraynode.storage.results.flyte_literals import none_literal, to_literal, value_type
from arraynode.storage.results.reading import read_results
from copilot import storage

_OUT_OF_REACH = {
    "dynamic-task": "a dynamic task, which needs Flyte's engine",
    "container_array": "a legacy map task: serialise the task inside it, or use flytekit.map_task",
}


class FlyteMap:
    """Maps a task over each list in `inputs` that `bound` does not name.

    Every item gets the other inputs whole. A `map_task` names its own bound lists. Raises ValueError if the
    task cannot run, or if the inputs do not fit the task.
    """

    def __init__(self, template: TaskTemplate, inputs: LiteralMap, *, bound: Collection[str] = ()) -> None:
        _check_runnable(template)
        self.template = template
        self._slices = slice_inputs(template, inputs, bound)

    @classmethod
    def read(cls, template: Location, inputs: Location, *, bound: Collection[str] = ()) -> Self:
        """Read a serialised TaskTemplate or TaskSpec, and an inputs.pb, from their paths or URLs."""
        return cls(read_template(template), read_literals(inputs), bound=bound)

    def spec(
        self,
        *,
        name: str,
        output_prefix: str,
        raw_prefix: str | None = None,
        pod: PodOptions | None = None,
        **policy: Any,
    ) -> ArraySpec:
        """Return a spec that runs on pods if `pod` is given, and otherwise on local processes.

        `policy` takes other fields of an ArraySpec, and overrides the template's retries and timeout.
        """
        raw = storage.absolute((raw_prefix or storage.join(output_prefix, "raw")).rstrip("/"))
        namespace = (pod and pod.namespace) or "default"
        setting = Setting(name=name or "map", raw_prefix=raw, in_pods=pod is not None, namespace=namespace)
        task, columns = translate(self.template, self._slices, setting)
        metadata = self.template.metadata
        defaults = {
            "retries": metadata.retries.retries,
            "timeout_seconds": metadata.timeout.ToTimedelta().total_seconds() or None,
            "interruptible": metadata.interruptible and pod is not None,
        }
        spec = ArraySpec(
            name=name,
            task=task,
            items=columns.items,
            output_prefix=output_prefix,
            pod=pod and pod_options(self.template, pod),
            **(defaults | policy),
        )
        if pod and is_raw(self.template) and spec.batch != 1:
            raise ValueError(f"a batch must be 1, as its items would share {fixed_paths(self.template)[1]}")
        return spec

    def gather(self, spec: ArraySpec, status: Status) -> str:
        """Write outputs.pb for a map that succeeded, and return its URL.

        The file has a collection for each output, with None in the place of an item that failed.
        """
        if status.phase is not MapPhase.SUCCEEDED or spec.output_prefix is None:
            raise ValueError("only a map that has succeeded has outputs")
        names = list(self.template.interface.outputs.variables)
        gathered = LiteralMap(literals={name: Literal(collection={}) for name in names})
        for result in read_results(spec, status) if names else ():
            with reading_result(result.index):
                literals = self._literals(result.outputs)
            for name in names:
                gathered.literals[name].collection.literals.append(literals[name])
        url = storage.join(spec.output_prefix, "outputs.pb")
        storage.write_bytes(url, gathered.SerializeToString(deterministic=True))
        return url

    def _literals(self, outputs: Mapping[str, Any] | None) -> Mapping[str, Literal]:
        variables = self.template.interface.outputs.variables
        if outputs is None:
            return {name: none_literal() for name in variables}
        if is_raw(self.template):
            return {name: _raw_literal(outputs[name], each.type) for name, each in variables.items()}
        literals: Mapping[str, Literal] = read_literals(outputs[LITERALS]).literals
        if missing := sorted(set(variables) - set(literals)):
            raise ValueError(f"its outputs.pb has no {missing[0]!r}")
        return literals


def _check_runnable(template: TaskTemplate) -> None:
    subject = f"the task {template.id.name!r:.100}"
    if template.type in _OUT_OF_REACH:
        raise ValueError(f"{subject} is {_OUT_OF_REACH[template.type]}")
    if template.HasField("k8s_pod"):
        raise ValueError(f"{subject} has a pod template: serialise it without, and give --pod-template")
    if not (template.container.command or template.container.args):
        raise ValueError(f"{subject}, of type {template.type!r:.60}, has no container command to run")


def _raw_literal(value: Any, type: LiteralType) -> Literal:
    ours = value_type(type)
    if ours.kind == "str":
        value = value.strip(" \t\n")
    literal = to_literal(value, ours)
    if type.HasField("blob"):
        literal.scalar.blob.metadata.type.CopyFrom(type.blob)
    return literal
