"""The two things that can happen to a request or a job: it ends for a cause, or it has to wait."""

from attrs import field, frozen

from arraynode.core import jobs
from arraynode.core.jobs import Outcome, Verdict
from copilot.formats.records import Span


@frozen
class Ending:
    verdict: Verdict
    cause: str = ""
    """Shared by many items, and shown in the status: never a log line or an item's value."""
    message: str = ""
    """This attempt's own story, for its error record."""
    span: Span | None = field(default=None, eq=False, kw_only=True)

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.verdict, self.cause)


SUCCEEDED = Ending(Verdict.COMMITTED)
STOPPED = Ending(Verdict.STOPPED, jobs.STOPPED.cause)
VANISHED = Ending(Verdict.SYSTEM, jobs.VANISHED.cause, "Its pod was gone before its end was seen.")


@frozen
class Delay:
    """Nobody's failure. The reason stays the same from try to try, so that the status does too."""

    reason: str
    at_least_seconds: float = 0.0
