"""A host that drives a node over real storage."""

import threading
import time
from contextlib import ExitStack
from pathlib import Path

from arraynode import ArrayNode, LocalExecutor, Status
from arraynode.storage.inputs.staging import listed_items, stage_items


def drive(
    spec, status=None, *, until=lambda status: status.done, abort=False, new_nodes=False, node=None, **local
):
    """Return the node and its status. Each call is a new host, on an `executor` or on local processes."""
    status, wake, deadline = status or Status.initial(spec), threading.Event(), time.monotonic() + 120

    def on_change(_uid):
        wake.set()

    with ExitStack() as stack:
        executor = local.get("executor") or stack.enter_context(LocalExecutor(on_change=on_change, **local))
        while not until(status):
            assert time.monotonic() < deadline, status
            if new_nodes or node is None:
                node = ArrayNode(spec, executor=executor, on_change=on_change)
            wake.clear()
            result = (node.abort if abort else node.reconcile)(status)
            status = result.status
            wake.wait(min(result.requeue_after or 0, 0.02))
    return node, status


def values(node, status):
    return [result.outputs["v"] for result in node.results(status)]


def files_under(folder):
    """SQLite's side files come and go with its readers."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and "journal" not in path.name)
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def stage(spec):
    """Put the spec's items under its prefix without claiming it, as the first release's nodes did."""
    if spec.task and spec.items is not None:
        items = listed_items(spec.items, spec.task)
        stage_items(spec.output_prefix, items, spec.task, uploads=spec.pod is not None)
