"""Reads a status of formats 1 to 3, which have no workers. Formats 1 and 2 also omit empty fields."""

from collections.abc import Mapping
from typing import Any

from arraynode.core.columns import ORIGINS
from arraynode.core.packed import PackedArray

CHECKED = (
    *("uid", "size", "batch", "revision", "generation", "done", "reason", "waiting", "sink_phase"),
    *("phase_version", "partial", "phase", "causes", "backoffs", "columns", "source"),
)
"""The fields that the checksum of formats 1 and 2 covers, in its order, as far as the status has them."""

DEFAULTS = {"source": "", "claim": "", "abandoned": [], "workers": 0}


def with_origins(columns: Mapping[str, Any], size: int) -> dict[str, Any]:
    """Add the columns that were stored only from a map's first retry or hit in the cache on."""
    return {**dict.fromkeys(ORIGINS, PackedArray.flags(size).encode()), **columns}
