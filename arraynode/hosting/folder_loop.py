"""The host's side of the round: read, reconcile, save, wait."""

import threading
import time
from collections.abc import Generator

from attrs import evolve

from arraynode.core.spec import MAX_ITEMS, ArraySpec
from arraynode.core.status import Status
from arraynode.executors.local import LocalExecutor
from arraynode.hosting.executors import open_executor
from arraynode.hosting.folder import RunFolder
from arraynode.hosting.folder_store import Store
from arraynode.hosting.pace import MAX_AHEAD, Pace, count_ended
from arraynode.node import ArrayNode, Round

# Another process's request to abort wakes nobody, and the caller may have been told to stop.
_POLL_SECONDS = 0.2


def rounds(folder: RunFolder) -> Generator[Status, None, None]:
    """Drive the map until it is done, and yield its saved status several times a second.

    The caller holds the folder's lock. Closing the generator ends local tasks, leaves others running and
    records nothing against either, so the map can be resumed.
    """
    wake = threading.Event()

    def on_change(_uid: str) -> None:
        wake.set()

    pace = Pace(folder.spec.parallelism, folder.spec.batch)
    status = folder.store.status()
    if status.done:
        return
    with folder.open_sink() as sink, open_executor(folder, on_change) as executor:
        node = ArrayNode(_node_spec(folder), executor=executor, sink=sink, on_change=on_change)
        while True:
            wake.clear()
            if _is_rescaled(folder):
                node.spec, pace.processes = _node_spec(folder), folder.spec.parallelism
                if isinstance(executor, LocalExecutor):
                    executor.resize(pace.processes)
            result = _round(node, folder.store, status, pace)
            status = result.status
            yield status
            if result.requeue_after is None:
                return
            time.sleep(pace.pause_seconds)
            wake.wait(min(result.requeue_after, _POLL_SECONDS - pace.pause_seconds))


def _node_spec(folder: RunFolder) -> ArraySpec:
    """A local executor bounds the processes, so to the node parallelism is the most that may be admitted.

    Every pod or agent's job that is admitted is live, so for them it stays what the user asked for.
    """
    spec = folder.spec
    ahead = MAX_AHEAD if folder.plan.is_local else 0
    return evolve(spec, parallelism=min(spec.parallelism + ahead, MAX_ITEMS))


def _is_rescaled(folder: RunFolder) -> bool:
    before = folder.plan.spec.parallelism
    if folder.store.changed_elsewhere():
        folder.plan = folder.store.plan()
    return folder.plan.spec.parallelism != before


def _round(node: ArrayNode, store: Store, status: Status, pace: Pace) -> Round:
    if reason := store.abort_reason():
        result = node.abort(status, reason)
    else:
        result = node.reconcile(status, slots=max(pace.window - status.live, 0))
    if result.status.revision != status.revision:
        store.save(result.status, replacing=status)
    # A node waits for its sink to come back. Ours is a file on a disk that is full or failing.
    if result.sink_error is not None:
        raise OSError(f"events cannot be recorded: {result.sink_error}") from result.sink_error
    ended = count_ended(result.status) - count_ended(status)
    pace.note(time.monotonic(), launched=status.live, ended=ended)
    return result
