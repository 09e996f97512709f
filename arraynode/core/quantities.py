"""Amounts of memory, CPUs and devices, spelled as Kubernetes spells them."""

import math
import re
from decimal import Decimal

QUANTITY = re.compile(r"(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d{1,2})?", re.ASCII)
MAX_AMOUNT = 1 << 60

_SCALES = {f"{prefix}i": Decimal(1024) ** power for power, prefix in enumerate("KMGTPE", 1)} | {
    prefix: Decimal(1000) ** power for power, prefix in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)
}
_WHOLE = re.compile(r"[0-9]+(\.0*)?")
_LEAST_MEMORY_BYTES = 1_000_000


def number_in(quantity: str) -> Decimal:
    match = QUANTITY.fullmatch(quantity)
    scale = _SCALES.get(match[2] or "") if match else None
    return Decimal(match[1]) * scale if match and scale else Decimal(quantity)


def amount_in(resource: str, text: str) -> float:
    """Return the bytes, CPUs or devices. Raises ValueError with words that follow the resource's name."""
    if resource.endswith("/gpu") and not _WHOLE.fullmatch(text):
        raise ValueError(f"must be a whole number, not {text!r:.60}")
    if not (QUANTITY.fullmatch(text) and (amount := number_in(text)) <= MAX_AMOUNT):
        examples = {"memory": "256Mi or 4Gi", "cpu": "2 or 500m"}.get(resource, "2, 500m or 256Mi")
        raise ValueError(f"must be a quantity, such as {examples}, not {text!r:.60}")
    if resource == "memory" and amount < _LEAST_MEMORY_BYTES:
        raise ValueError(f"of {text!r:.60} is under a megabyte: give a unit, such as M, Mi, G or Gi")
    return math.ceil(amount * 1000) / 1000 if resource == "cpu" else math.ceil(amount)


def quantity_of(amount: float) -> str:
    if (thousandths := round(amount * 1000)) % 1000:
        return f"{thousandths}m"
    whole = round(amount)
    if whole % (1 << 20):
        return str(whole)
    return f"{whole >> 20}Mi" if whole % (1 << 30) else f"{whole >> 30}Gi"
