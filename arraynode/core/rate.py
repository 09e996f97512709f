"""How a rate is spelled."""

import math
import re

PATTERN = r"^\s*(\d+\.?\d*|\.\d+)\s*/\s*(s|sec|second|m|min|minute|h|hour)\s*$"
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600}


def per_second(rate: object) -> float:
    match = re.match(PATTERN, rate) if isinstance(rate, str) else None
    if not match or not 0 < float(match[1]) < math.inf:
        raise ValueError(f"rate must be a number above 0 and a unit, such as 50/s or 600/m, not {rate!r:.60}")
    return float(match[1]) / _UNIT_SECONDS[match[2][0]]
