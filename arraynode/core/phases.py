"""The phases of a map and of a subtask, and the one table of moves between them.

Within a generation a final phase has no way out. The tables in the docs are tested against `MOVES`.
"""

import enum
from collections.abc import Mapping
from functools import cached_property

from copilot.errors import Error


class Phase(enum.Enum):
    @cached_property
    def final(self) -> bool:
        return not MOVES[self]

    @cached_property
    def label(self) -> str:
        return self.name.lower()

    # Enum hashes a member's name in Python code, which shows in every look-up in MOVES.
    __hash__ = object.__hash__


class MapPhase(Phase):
    PENDING = 0
    """The map's items are being staged."""
    RUNNING = 1
    GATHERING = 2
    """Enough subtasks succeeded, and their results are being written in order."""
    SUCCEEDED = 4
    FAILED = 5
    ABORTED = 6


class SubtaskPhase(Phase):
    # The values are stored. SUCCEEDED and FAILED differ in one bit, so a mix of them costs one plane.
    PENDING = 0
    QUEUED = 1
    """The subtask was admitted, and has not yet been seen to run."""
    RUNNING = 2
    RETRYING = 3
    """An attempt failed, and the next waits for its back-off or for a slot."""
    SUCCEEDED = 4
    FAILED = 5
    ABORTED = 6


_M, _S = MapPhase, SubtaskPhase

MOVES: Mapping[Phase, tuple[Phase, ...]] = {
    _M.PENDING: (_M.RUNNING, _M.FAILED, _M.ABORTED),
    _M.RUNNING: (_M.GATHERING, _M.FAILED, _M.ABORTED),
    _M.GATHERING: (_M.SUCCEEDED, _M.FAILED, _M.ABORTED),
    _M.SUCCEEDED: (),
    _M.FAILED: (),
    _M.ABORTED: (),
    _S.PENDING: (_S.QUEUED, _S.ABORTED),
    # A short attempt can end unseen. A subtask whose job ended before its turn is pending again.
    _S.QUEUED: (_S.RUNNING, _S.PENDING, _S.RETRYING, _S.SUCCEEDED, _S.FAILED, _S.ABORTED),
    _S.RUNNING: (_S.RETRYING, _S.SUCCEEDED, _S.FAILED, _S.ABORTED),
    _S.RETRYING: (_S.QUEUED, _S.ABORTED),
    _S.SUCCEEDED: (),
    _S.FAILED: (),
    _S.ABORTED: (),
}


class IllegalMove(RuntimeError, Error):
    """A bug in the engine. The round is lost, and the saved status stays as it was."""


def check_move(old: Phase, new: Phase, index: int | None = None) -> None:
    if new not in MOVES[old]:
        subject = "the map" if index is None else f"subtask {index}"
        raise IllegalMove(f"{subject} cannot go from {old.name} to {new.name}")
