"""The retry policy: who pays for an attempt's end, and when the next one may start."""

from signal import Signals

from arraynode.core.columns import Row
from arraynode.core.jobs import OUT_OF_MEMORY, Outcome, Verdict
from arraynode.core.sizes import NO_SIZE, Size
from arraynode.core.spec import ArraySpec
from copilot.limits.backoff import backoff_seconds

FIRST_BACKOFF_SECONDS = 1
MAX_BACKOFF_SECONDS = 20
_KILLED = {f"killed by {each.name}": 128 + each for each in Signals}


def retry_seconds(failures: int) -> float:
    """The wait after that many failures in a row."""
    return backoff_seconds(failures, FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)


def charge(spec: ArraySpec, row: Row, outcome: Outcome, size: Size = NO_SIZE) -> float | None:
    """Charge a failed attempt to its budget. Returns the seconds until a retry, or None if there is none."""
    if outcome == OUT_OF_MEMORY and spec.pod and row.memory_doublings < len(spec.pod.memory_steps(size)):
        row.memory_doublings += 1
        return 0
    match outcome.verdict:
        case Verdict.USER if row.user_failures < spec.retries and not _is_ruled_out(spec, outcome.cause):
            row.user_failures += 1
            return retry_seconds(row.user_failures)
        case Verdict.SYSTEM if row.system_failures < spec.system_retries:
            row.system_failures += 1
            if spec.interruptible and row.system_failures == spec.system_retries:
                row.off_spot = True
            return retry_seconds(row.system_failures)
        case Verdict.STOPPED:
            return 0
        case _:
            return None


def _is_ruled_out(spec: ArraySpec, cause: str) -> bool:
    """Return whether `no_retry_on` has the task's exit code, or the code that a shell gives its signal."""
    causes = (f"exit code {code}" for code in spec.no_retry_on)
    return cause in causes or _KILLED.get(cause) in spec.no_retry_on
