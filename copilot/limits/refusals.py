"""When a server's error is waited out, and when it is final: one rule for runner, copilot and controller.

`storage_errors.py` gives storage's errors their kinds, and `arraynode/kube/refusals.py` the API server's.
"""

import enum
import time
from collections.abc import Callable

from attrs import Factory, define, frozen

DOUBT_SECONDS = 120.0
"""How long a doubtful refusal is waited for."""


class RefusalKind(enum.Enum):
    OUTAGE = enum.auto()
    """No answer, too many requests, a quota. It is waited for, however long that takes."""
    LOGIN = enum.auto()
    """The credentials are absent, expired or not accepted. They are loaded again, and waited for."""
    DOUBTFUL = enum.auto()
    """It reads as lasting, but a server that is starting, a proxy or a webhook gives it in passing too."""
    LASTING = enum.auto()
    """No wait will mend it."""


@frozen
class Refusal:
    kind: RefusalKind
    reason: str
    """In words that quote no value, and stay the same from try to try."""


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
        """Call it for each refusal, as the first of a doubtful one starts its clock."""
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
