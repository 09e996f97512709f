"""Starting the next generation of a run folder's map."""

from collections.abc import Iterable

from arraynode.core.generations import next_generation
from arraynode.core.phases import MapPhase
from arraynode.hosting.folder import RunFolder
from arraynode.hosting.plan import Plan


def begin_generation(folder: RunFolder, plan: Plan, only: Iterable[int] | None) -> None:
    """Save the next generation with its plan, unless no work is left for one. The caller holds the lock."""
    status = folder.store.status()
    following = next_generation(status, only)
    if status.phase is not MapPhase.SUCCEEDED or following.columns.due.count(1):
        folder.store.begin_generation(plan, following, replacing=status)
        folder.plan = plan
