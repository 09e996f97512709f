"""A failed call as its message shows it: a line with the cause, then the traceback."""

import os
import pickle
import traceback
from concurrent.futures import CancelledError

from copilot.formats.calls import Kind, Message

_OUR_FILES = os.path.dirname(__file__)


def trace_of(error: BaseException) -> bytes:
    """Return an error's cause and traceback. The cause goes into the status, so it names only the type."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OUR_FILES):
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return f"raised {type(error).__name__}\n{trace}".encode(errors="backslashreplace")


def timed_out(limit_seconds: float | None) -> TimeoutError:
    return TimeoutError(f"timed out after {limit_seconds} s")


def aborted() -> CancelledError:
    return CancelledError("aborted")


def failure(kind: Kind, index: int, attempt: int, error: Exception, cause: str = "") -> Message:
    """Return the message for a built-in exception that no call raised."""
    shown = f"{cause or error}\n".encode(errors="backslashreplace")
    return Message(kind, index, attempt, body=pickle.dumps(error), shown=shown)
