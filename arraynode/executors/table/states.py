"""The states of a job in the table, and what moves it between them.

A job has three states at once: what the node wishes for it, what is known of its presence at the backend, and
how far its records have been judged. In the tables below, a happening that a state does not list leaves
that state as it is.
"""

from enum import StrEnum, auto


class Wish(StrEnum):
    UNCLAIMED = auto()
    """A poll found the job. Only the node knows the rest of its batch, or that the job is the map's own."""
    RUN = auto()
    STOP = auto()
    RELEASE = auto()


class Presence(StrEnum):
    ABSENT = auto()
    """The job has never existed, as far as is known."""
    SOUGHT = auto()
    """The job may exist, and the next poll will tell."""
    UNANSWERED = auto()
    """A submit has raised an error, and no poll has begun since."""
    MAY_APPEAR = auto()
    """No poll lists the job, but a submit that got no answer can still take effect."""
    HIDDEN = auto()
    """The job may run though no poll would list it, so a stop cancels it all the same."""
    LIVE = auto()
    ENDED = auto()
    """The job has ended, and is still listed."""
    GONE = auto()
    ABANDONED = auto()
    """The job was lost for too long. It counts as ended, though it is listed and may run on."""
    DISMISSED = auto()
    """The job is abandoned, released and cancelled. The table keeps it only so as not to adopt it again."""
    WRITTEN_OFF = auto()
    """The job was abandoned, and is no longer listed."""


class Judgement(StrEnum):
    UNREAD = auto()
    """The job may have run before this table knew of it, so its records come before a submit."""
    OPEN = auto()
    JUDGED = auto()
    """The job's outcomes are complete."""


class Happening(StrEnum):
    LAUNCHED = auto()
    STOPPED = auto()
    RELEASED = auto()

    SUBMITTED = auto()
    SUBMIT_RAISED = auto()
    SEEN_LIVE = auto()
    SEEN_ENDED = auto()
    MISSED = auto()
    """A poll that would have listed the job has left it out."""
    RULED_OUT = auto()
    """The time for the job to appear is over, or its records show that nothing of it is left to run."""
    UNFINDABLE = auto()
    """The time for the job to appear is over, and its backend does not list every job."""
    LOST_TOO_LONG = auto()
    CANCELLED = auto()

    LOOKED_UP = auto()
    SETTLED = auto()
    RETURNED = auto()
    """A job that was judged is listed or alive after all, as happens when a submit takes effect late."""


WISHES = {
    Wish.UNCLAIMED: {
        Happening.LAUNCHED: Wish.RUN,
        Happening.STOPPED: Wish.STOP,
        Happening.RELEASED: Wish.RELEASE,
    },
    Wish.RUN: {Happening.STOPPED: Wish.STOP, Happening.RETURNED: Wish.STOP, Happening.RELEASED: Wish.RELEASE},
    Wish.STOP: {Happening.RELEASED: Wish.RELEASE},
    Wish.RELEASE: {},
}

_SEEN = {Happening.SEEN_LIVE: Presence.LIVE, Happening.SEEN_ENDED: Presence.ENDED}
_UNSEEN = _SEEN | {Happening.SUBMITTED: Presence.LIVE, Happening.SUBMIT_RAISED: Presence.UNANSWERED}
_FOLLOWED = _SEEN | {Happening.MISSED: Presence.GONE, Happening.LOST_TOO_LONG: Presence.ABANDONED}
PRESENCES = {
    Presence.ABSENT: _UNSEEN,
    Presence.SOUGHT: _UNSEEN | {Happening.MISSED: Presence.ABSENT},
    Presence.UNANSWERED: _UNSEEN | {Happening.MISSED: Presence.MAY_APPEAR},
    Presence.MAY_APPEAR: _UNSEEN
    | {Happening.RULED_OUT: Presence.ABSENT, Happening.UNFINDABLE: Presence.HIDDEN},
    Presence.HIDDEN: _UNSEEN | {Happening.RULED_OUT: Presence.ABSENT, Happening.CANCELLED: Presence.SOUGHT},
    Presence.LIVE: _FOLLOWED,
    Presence.ENDED: _FOLLOWED,
    Presence.GONE: _SEEN,
    Presence.ABANDONED: {Happening.MISSED: Presence.WRITTEN_OFF, Happening.CANCELLED: Presence.DISMISSED},
    Presence.DISMISSED: {Happening.MISSED: Presence.WRITTEN_OFF},
    Presence.WRITTEN_OFF: dict.fromkeys(_SEEN, Presence.ABANDONED),
}

JUDGEMENTS = {
    Judgement.UNREAD: {Happening.LOOKED_UP: Judgement.OPEN, Happening.SETTLED: Judgement.JUDGED},
    Judgement.OPEN: {
        Happening.SUBMIT_RAISED: Judgement.UNREAD,
        # A job that got no answer may have appeared, left its record and gone again between two polls.
        Happening.MISSED: Judgement.UNREAD,
        Happening.SETTLED: Judgement.JUDGED,
    },
    Judgement.JUDGED: {Happening.RETURNED: Judgement.OPEN},
}

LISTED = frozenset({Presence.LIVE, Presence.ENDED, Presence.ABANDONED, Presence.DISMISSED})
GIVEN_UP = frozenset({Presence.ABANDONED, Presence.DISMISSED, Presence.WRITTEN_OFF})
EXPECTED = frozenset(presence for presence, moves in PRESENCES.items() if Happening.MISSED in moves) | {
    Presence.MAY_APPEAR
}
"""The states in which a poll that leaves the job out is news."""
