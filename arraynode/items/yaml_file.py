"""Reads one document of bounded size from a user's YAML or JSON file, as JSON values, and writes YAML."""

import json
import math
import os
import re
from collections.abc import Iterable
from typing import Any

import yaml

from arraynode.items.text_file import TextFile

MAX_BYTES = 1 << 20
MAX_DEPTH = 64

_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$")
_SURROGATE_PAIR = re.compile(r"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)


class Respelt(str):
    """The text of a bare value, such as `007` or `no`, whose `meaning` in YAML is spelt otherwise."""

    meaning: bool | int | float


class _StrictLoader(yaml.SafeLoader):
    """Reads as Kubernetes does: a key, a date and `12:30` are text. A repeated key is refused."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep) for key, value in node.value}

    def fetch_flow_collection_start(self, token_class: type) -> None:
        # The scanner revisits every open bracket at each token, so the depth is checked before `_measure`.
        if self.flow_level > MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(token_class)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return str(self.construct_scalar(node))

    def refuse(self, node: yaml.Node) -> None:
        raise _fault(node, f"JSON has nothing like {node.tag}")

    def construct_number(self, node: yaml.ScalarNode) -> object:
        try:
            number = self.construct_yaml_int(node) if node.tag == f"{_TAG}int" else float(node.value)
            return number if ":" not in node.value and math.isfinite(number) else node.value
        except (ValueError, OverflowError, IndexError):
            return node.value


_StrictLoader.add_constructor(f"{_TAG}int", _StrictLoader.construct_number)
_StrictLoader.add_constructor(f"{_TAG}float", _StrictLoader.construct_number)
for _name in ("timestamp", "value", "binary", "merge"):
    _StrictLoader.add_constructor(_TAG + _name, _StrictLoader.construct_text)
for _name in ("set", "omap", "pairs"):
    _StrictLoader.add_constructor(_TAG + _name, _StrictLoader.refuse)


class _SpellingLoader(_StrictLoader):
    def construct_spelt(self, node: yaml.ScalarNode) -> object:
        meaning = self.construct_yaml_bool(node) if node.tag == f"{_TAG}bool" else self.construct_number(node)
        if not isinstance(meaning, int | float) or json.dumps(meaning) == node.value:
            return meaning
        text = Respelt(node.value)
        text.meaning = meaning
        return text


for _name in ("bool", "int", "float"):
    _SpellingLoader.add_constructor(_TAG + _name, _SpellingLoader.construct_spelt)
# Kubernetes reads 1e3 as a number, and PyYAML does not.
_SpellingLoader.add_implicit_resolver(f"{_TAG}float", _EXPONENT, list("-+0123456789"))


class _Dumper(yaml.SafeDumper):
    """Quotes more than PyYAML would, because Kubernetes does not read `n`, `1e3` or `0o7` as text."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_safe = text[:1].isalpha() and len(text) > 1 and text.isprintable()
        return self.represent_scalar(f"{_TAG}str", text, style=None if is_safe else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(documents: Iterable[Any]) -> str:
    """Return the documents as YAML in which every reader finds the same types."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1 << 30)


def read_document(path: str | os.PathLike[str], what: str, *, spellings: bool = False) -> Any:
    """Return the file's one document, or raise ValueError, with the line if known. `what` names the content.

    With `spellings`, a number or boolean that is not spelt as in JSON is given as a `Respelt`.
    """
    file = TextFile(path, what=what, max_bytes=MAX_BYTES)
    text = file.read()
    try:
        return _parse((_SpellingLoader if spellings else _StrictLoader)(_as_yaml(text)))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise ValueError(f"{file.name}, line {mark.line + 1 if mark else 1}: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"{file.name}, line {line}: text cannot hold a control character") from None
    except RecursionError:
        raise ValueError(f"{file.name} is nested more than {MAX_DEPTH} deep") from None
    except KeyError as error:
        raise ValueError(f"{file.name}: {error!s:.60} is neither true nor false") from None


def _as_yaml(text: str) -> str:
    """Rewrite the two things in JSON that YAML lacks: tabs between tokens, and escaped surrogate pairs."""
    if not text.lstrip().startswith("{"):
        return text
    return _SURROGATE_PAIR.sub(
        lambda escape: escape[0] if escape[0] == "\\\\" else json.loads(f'"{escape[0]}"'),
        text.replace("\t", " "),
    )


def _parse(loader: _StrictLoader) -> Any:
    found = None
    while loader.check_node():
        node = loader.get_node()
        if node is None or node.tag == f"{_TAG}null":
            continue
        if found is not None:
            raise _fault(node, "a second document begins, and only one is read")
        found = node
    if found is None:
        return None
    _measure(found, {}, depth=0)
    return loader.construct_document(found)


def _measure(node: yaml.Node, known: dict[int, tuple[int, int]], depth: int) -> tuple[int, int]:
    """Return the node's rough size in bytes and the levels below it, with its aliases written out."""
    size, levels = known.get(id(node), (0, 0))
    if depth + levels > MAX_DEPTH:
        raise _fault(node, f"nested more than {MAX_DEPTH} deep, or inside itself")
    if size:
        return size, levels
    if isinstance(node, yaml.ScalarNode):
        size = len(node.value) + 1
    else:
        children = [_measure(child, known, depth + 1) for child in _children(node)]
        size = 1 + sum(each for each, _ in children)
        levels = max((below + 1 for _, below in children), default=0)
    if size > MAX_BYTES:
        raise _fault(node, f"its aliases expand past the limit of {MAX_BYTES:,} bytes")
    known[id(node)] = size, levels
    return size, levels


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.SequenceNode):
        return list(node.value)
    keys = set()
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _fault(key, "a key must be text; put a value that starts with {{ in quotes")
        if key.value in keys:
            raise _fault(key, f"the key {key.value!r:.60} is given twice")
        keys.add(key.value)
    return [child for pair in node.value for child in pair]


def _fault(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
