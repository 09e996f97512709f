"""Decides which of a task's inputs are mapped, and which inputs every item gets whole."""

from collections.abc import Collection, Mapping, Sequence

from attrs import frozen
from flyteidl.core import types_pb2
from flyteidl.core.literals_pb2 import Literal, LiteralMap
from flyteidl.core.tasks_pb2 import TaskTemplate
from flyteidl.core.types_pb2 import LiteralType

from arraynode.flyte.messages import inlined
from arraynode.storage.results.flyte_literals import none_literal


@frozen
class Slices:
    types: Mapping[str, LiteralType]
    """The types of one item's inputs."""
    mapped: Mapping[str, Sequence[Literal]]
    bound: Mapping[str, Literal]
    size: int
    is_map_task: bool

    def item(self, index: int) -> LiteralMap:
        """Return an item's mapped inputs. A map_task slices its own lists, so it gets lists of one value."""
        literals = {name: column[index] for name, column in self.mapped.items()}
        if self.is_map_task:
            literals = {name: Literal(collection={"literals": [each]}) for name, each in literals.items()}
        return LiteralMap(literals=literals)


def slice_inputs(template: TaskTemplate, inputs: LiteralMap, bound: Collection[str]) -> Slices:
    types = {name: variable.type for name, variable in sorted(template.interface.inputs.variables.items())}
    if unknown := sorted({*inputs.literals, *bound} - types.keys()):
        raise ValueError(f"the task has no input {unknown[0]!r}: it has {', '.join(types) or 'none'}")
    own_bound = _bound_by_map_task(template)
    if own_bound is not None and (extra := sorted(set(bound) - own_bound)):
        raise ValueError(f"this map_task maps over {extra[0]!r}: bind it with functools.partial")
    whole, mapped = {}, {}
    for name, type in types.items():
        literal = _given(name, type, inputs)
        is_list = literal.HasField("collection")
        if name in (own_bound or bound) or (own_bound is None and not is_list):
            whole[name] = literal
            continue
        if not is_list:
            raise ValueError(f"this map_task maps over {name!r}, which must be a list")
        mapped[name] = literal.collection.literals
        types[name] = type if own_bound is None else type.collection_type
        if types[name].HasField("collection_type") and any(each.HasField("scalar") for each in mapped[name]):
            raise ValueError(f"the input {name!r} takes a list: give a list of lists, or bind it (--bound)")
    if not mapped and not (types and types.keys() == set(own_bound or bound)):
        raise ValueError("there is nothing to map over: no input that is not bound is a list")
    return Slices(types, mapped, whole, _size(mapped), own_bound is not None)


def _given(name: str, type: LiteralType, inputs: LiteralMap) -> Literal:
    if name in inputs.literals:
        return inlined(inputs.literals[name])
    if any(each.HasField("simple") and each.simple == types_pb2.NONE for each in type.union_type.variants):
        return none_literal()
    raise ValueError(f"the inputs have no {name!r}, which the task needs")


def _bound_by_map_task(template: TaskTemplate) -> set[str] | None:
    """Return the bound inputs that a map_task names in its resolver's arguments, or None for other tasks."""
    words = [*template.container.command, *template.container.args]
    for at, word in enumerate(words):
        if word.endswith(".ArrayNodeMapTaskResolver") and words[at + 1 : at + 3] == ["--", "vars"]:
            return set("".join(words[at + 3 : at + 4]).split(",")) - {""}
    return None


def _size(mapped: Mapping[str, Sequence[Literal]]) -> int:
    sizes = {name: len(column) for name, column in mapped.items()}
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{name!r} has {size:,}" for name, size in sizes.items())
        raise ValueError(f"mapped lists must be equally long: {listed}")
    return next(iter(sizes.values()), 1)
