"""A better request of memory or CPUs, for a map whose own is far from what its items used."""

import math
from collections.abc import Sequence

from arraynode.core.jobs import OUT_OF_MEMORY
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.pod import amount_in
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.report.counts import size
from arraynode.storage.results.reading import Usage

_HEADROOM = 1.25
_OWN_BYTES = 64 << 20
"""For our own processes, which a Slurm job's memory has to hold too."""
_FULL = 0.9
"""A job that uses this share of its request is about to be killed or throttled."""


def cpus_busy(usage: Usage) -> float | None:
    """Return how many CPUs an attempt kept busy on average. CPU time is too coarse for a quick attempt."""
    if usage.cpu_seconds is None or usage.seconds is None or usage.seconds < 0.1:
        return None
    return usage.cpu_seconds / usage.seconds


def advise(spec: ArraySpec, status: Status, usages: Sequence[Usage]) -> list[str]:
    """Only a map that has succeeded is advised to ask for less, since any other has more to show."""
    resources, slots = spec.pod.resources if spec.pod else {}, min(spec.slots or 1, status.size)
    advice = []
    for name, advisor in (("memory", _memory), ("cpu", _cpu)):
        # A request with a placeholder differs from item to item.
        asked = resources.get(name, "")
        if asked and "{{" not in asked and (found := advisor(float(amount_in(asked)), slots, status, usages)):
            amount, reason = found
            advice.append(f"--{name} {amount}, not {asked} ({reason})")
    return advice


def _memory(asked: float, slots: int, status: Status, usages: Sequence[Usage]) -> tuple[str, str] | None:
    peaks = sorted((peak for each in usages if (peak := each.peak_memory_bytes)), reverse=True)
    # A request is the whole job's, and the hungriest items may meet in one job.
    need = sum(peaks[:slots]) + (peaks[-1] * max(slots - len(peaks), 0) if peaks else 0)
    enough = _rounded_up(need * _HEADROOM + _OWN_BYTES)
    if _has_run_out(status):
        # What a killed item was seen to hold is less than it needed.
        return _quantity(max(enough, _rounded_up(2 * asked))), "items ran out of memory"
    is_known = status.phase is MapPhase.SUCCEEDED and len(peaks) > len(usages) / 2
    if need > _FULL * asked or (is_known and 2 * enough <= asked):
        reason = f"{slots} slots may hold {size(need)}" if slots > 1 else f"an item held up to {size(need)}"
        return _quantity(enough), reason
    return None


def _has_run_out(status: Status) -> bool:
    failed = status.columns.phase.among([SubtaskPhase.FAILED.value]).selected()
    causes = [at for at, cause in enumerate(status.causes) if cause.startswith(OUT_OF_MEMORY.cause)]
    return any(status.columns.cause.where(failed, cause) for cause in causes)


def _cpu(asked: float, slots: int, status: Status, usages: Sequence[Usage]) -> tuple[str, str] | None:
    """Long items count for more than short ones, as they do in a job's time."""
    timed = [(busy, each.seconds or 0) for each in usages if (busy := cpus_busy(each)) is not None]
    if (seconds := sum(length for _, length in timed)) < 1:
        return None
    mean, most = slots * sum(busy * length for busy, length in timed) / seconds, slots * max(timed)[0]
    reason = f"a job kept {mean:.1f} busy"
    if mean > 1.5 * asked:
        return str(max(round(mean), math.floor(asked) + 1)), reason
    if mean > _FULL * asked and asked < slots:
        # Tasks that are held to their request cannot show how much more they would use.
        return str(slots), f"{reason}, with {slots} slots" if slots > 1 else reason
    if status.phase is MapPhase.SUCCEEDED and 2 * (enough := max(math.ceil(most - 0.1), 1)) <= asked:
        return str(enough), reason
    return None


def _rounded_up(amount: float) -> int:
    """Return a round number of bytes that is less than a quarter above the amount."""
    step = 1 << max(int(amount).bit_length() - 3, 20)
    return math.ceil(amount / step) * step


def _quantity(amount: int) -> str:
    return f"{amount >> 20}Mi" if amount % (1 << 30) else f"{amount >> 30}Gi"
