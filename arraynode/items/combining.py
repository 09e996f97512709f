"""The items of several sources: one after another, or crossed."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from arraynode.items.names import LONE_INPUT
from arraynode.items.sources import Items
from arraynode.items.table_cells import left_out
from copilot.urls import without_secrets

log = logging.getLogger(__name__)


def each_once(globs: Sequence[Items]) -> Items:
    """Join the globs' matches. A path that several patterns match keeps its first place."""
    paths = dict.fromkeys(row[LONE_INPUT] for each in globs for row in each.rows())
    return Items(globs[0].inputs, lambda: ({LONE_INPUT: path} for path in paths))


def in_turn(paths: Sequence[str], items_in: Callable[[str], Items]) -> Items:
    """Chain the items of the files, opening each in its turn. All need the inputs of the first file."""
    first = items_in(paths[0])

    def rows() -> Iterator[dict[str, Any]]:
        yield from first.rows()
        for path in paths[1:]:
            items = items_in(path)
            for row in items.rows():
                if items.inputs != first.inputs:
                    name, first_name = without_secrets(path), without_secrets(paths[0])
                    raise ValueError(
                        f"{name} has the inputs {_listed(items)}, and {first_name} has {_listed(first)}: "
                        "all files need the same names, and --input can give them the same types"
                    )
                yield row

    return Items(first.inputs, rows) if paths[1:] else first


def agreeing(files: Mapping[str, Items], is_used: Callable[[str], bool]) -> dict[str, Items]:
    """Return the items of each file, without the unused inputs that a file lacks or types differently."""
    filled = [items.inputs for items in files.values() if next(items.rows(), None)]
    names = dict.fromkeys(name for inputs in filled for name in inputs if not is_used(name))
    odd = [name for name in names if len({inputs.get(name) for inputs in filled}) > 1]
    for name in odd:
        log.warning("arraynode: %s", left_out(name, "the items files differ in it"))

    def without_odd(named: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in named.items() if name not in odd}

    def narrowed(items: Items) -> Items:
        return Items(without_odd(items.inputs), lambda: map(without_odd, items.rows())) if odd else items

    return {path: narrowed(items) for path, items in files.items()}


def crossed(items: Items, product: Items) -> Items:
    """Pair each item with each combination of `product`. The combinations vary faster."""
    if both := sorted(items.inputs.keys() & product.inputs.keys()):
        raise ValueError(f"spec.items.product {both[0]}: the items have an input of that name already")
    return Items(
        items.inputs | product.inputs, lambda: (row | each for row in items.rows() for each in product.rows())
    )


def _listed(items: Items) -> str:
    return ", ".join(f"{name}:{kind}" for name, kind in items.inputs.items())[:200]
