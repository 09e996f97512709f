"""Reads the pods of earlier releases, which do not list the containers that were declared."""

from collections.abc import Mapping, Sequence
from typing import Any


def declared_among(containers: Sequence[Mapping[str, Any]]) -> list[str]:
    """Name the user's containers, which were given the item's index, unlike those that a webhook added."""
    variables = {each["name"]: [entry["name"] for entry in each.get("env", ())] for each in containers}
    return [name for name in variables if "ARRAYNODE_INDEX" in variables[name]] or list(variables)
