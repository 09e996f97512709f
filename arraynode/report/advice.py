"""A better request of memory or CPUs, for a map whose own is far from what its items used."""

import math
from collections.abc import Sequence

from arraynode.core.jobs import OUT_OF_MEMORY
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.quantities import number_in, quantity_of
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.report.counts import size
from arraynode.storage.results.reading import Usage
from copilot.formats.sizes import is_by_item

_HEADROOM = 1.25
_OWN_BYTES = 64 << 20
"""The memory of arraynode's own processes, which a Slurm job has to hold too."""
_FULL = 0.9
"""A job that uses this share of its request is about to be killed or throttled."""

_Advice = tuple[str, str]
"""An amount to ask for, and the reason."""


def cpus_busy(usage: Usage) -> float | None:
    """Return how many CPUs an attempt kept busy on average. CPU time is too coarse for a quick attempt."""
    if usage.cpu_seconds is None or usage.seconds is None or usage.seconds < 0.1:
        return None
    return usage.cpu_seconds / usage.seconds


def advise(spec: ArraySpec, status: Status, usages: Sequence[Usage]) -> list[str]:
    """Return advice on resources. Only a map that has succeeded is told to ask for less."""
    if not spec.pod:
        return []
    memory, cpu, cap = (
        spec.pod.resources.get("memory", ""),
        spec.pod.resources.get("cpu"),
        spec.pod.max_memory,
    )
    advisors = (
        # With a cap, an item that needs more than the request gets more by itself.
        ("max-memory", cap, _more_memory)
        if cap and not is_by_item(memory)
        else ("memory", memory, _more_memory),
        ("memory", memory, _less_memory),
        ("cpu", cpu, _cpu),
    )
    slots, advice = min(spec.slots or 1, status.size), []
    for flag, asked, advisor in advisors:
        # A request with a placeholder differs from item to item.
        if (
            asked
            and not is_by_item(asked)
            and (found := advisor(float(number_in(asked)), slots, status, usages))
        ):
            advice.append(f"--{flag} {found[0]}, not {asked} ({found[1]})")
    if is_by_item(memory) and _has_run_out(status):
        advice.append(f"raise {memory} in the rows that ran out of memory, or give a higher --max-memory")
    return advice


def _more_memory(asked: float, slots: int, status: Status, usages: Sequence[Usage]) -> _Advice | None:
    need, enough, reason = _memory_needed(slots, usages)
    if _has_run_out(status):
        # What a killed item was seen to hold is less than it needed.
        return quantity_of(max(enough, _rounded_up(2 * asked))), "items ran out of memory"
    return (quantity_of(enough), reason) if need > _FULL * asked else None


def _less_memory(asked: float, slots: int, status: Status, usages: Sequence[Usage]) -> _Advice | None:
    _, enough, reason = _memory_needed(slots, usages)
    is_known = sum(each.peak_memory_bytes is not None for each in usages) > len(usages) / 2
    is_safe = is_known and status.phase is MapPhase.SUCCEEDED and not _has_run_out(status)
    return (quantity_of(enough), reason) if is_safe and 2 * enough <= asked else None


def _memory_needed(slots: int, usages: Sequence[Usage]) -> tuple[int, int, str]:
    """Return what a job holds if the hungriest items meet in it, a request with room for that, and why."""
    peaks = sorted((peak for each in usages if (peak := each.peak_memory_bytes)), reverse=True) or [0]
    need = sum(peaks[:slots]) + peaks[-1] * max(slots - len(peaks), 0)
    reason = f"{slots} slots may hold {size(need)}" if slots > 1 else f"an item held up to {size(need)}"
    return need, _rounded_up(need * _HEADROOM + _OWN_BYTES), reason


def _has_run_out(status: Status) -> bool:
    failed = status.columns.phase.among([SubtaskPhase.FAILED.value]).selected()
    causes = [at for at, cause in enumerate(status.causes) if cause.startswith(OUT_OF_MEMORY.cause)]
    return any(status.columns.cause.where(failed, cause) for cause in causes)


def _cpu(asked: float, slots: int, status: Status, usages: Sequence[Usage]) -> _Advice | None:
    """Advise on the request of CPUs. Each item is weighted by how long it ran."""
    timed = [(busy, each.seconds or 0) for each in usages if (busy := cpus_busy(each)) is not None]
    if (seconds := sum(length for _, length in timed)) < 1:
        return None
    mean, most = slots * sum(busy * length for busy, length in timed) / seconds, slots * max(timed)[0]
    reason = f"a job kept {mean:.1f} CPUs busy"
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
