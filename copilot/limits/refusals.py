"""When a server's error is waited out, and when it is final: one rule for runner, copilot and controller.

`copilot/storage/errors.py` classifies storage's errors, and `arraynode/kube/refusals.py` the API server's.
"""

import enum
import time
from collections.abc import Callable

from attrs import Factory, define, frozen

DOUBT_SECONDS = 120.0
"""How long a doubtful refusal is waited for."""


class RefusalKind(enum.Enum):
    OUTAGE = enum.auto()
    """There is no answer, or too many requests, or a quota. This is waited for, however long it takes."""
    LOGIN = enum.auto()
    """The credentials are absent, expired or not accepted. They are loaded again, and waited for."""
    DOUBTFUL = enum.auto()
    """The refusal reads as lasting, but a starting server, a proxy or a webhook may give it in passing."""
    LASTING = enum.auto()
    """No wait will mend the refusal."""


@frozen
class Refusal:
    kind: RefusalKind
    reason: str
    """The cause, in words that quote no value and stay the same from try to try."""


@define
class RefusalHistory:
    """How one kind of request has fared, which tells the user's mistake from a passing fault."""

    has_worked: bool = False
    """Whether the credentials were ever accepted, also in an earlier process that ran the same map."""
    clock: Callable[[], float] = time.monotonic
    _doubted_since: dict[str, float] = Factory(dict)

    def note_success(self) -> None:
        self.has_worked = True
        self._doubted_since.clear()

    def is_final(self, refusal: Refusal) -> bool:
        """Return whether to give up. Call this for every refusal: a doubtful refusal starts a clock."""
        match refusal.kind:
            case RefusalKind.OUTAGE:
                return False
            case RefusalKind.LOGIN:
                return not self.has_worked
            case RefusalKind.DOUBTFUL:
                now = self.clock()
                return now - self._doubted_since.setdefault(refusal.reason, now) >= DOUBT_SECONDS
            case RefusalKind.LASTING:
                return True
