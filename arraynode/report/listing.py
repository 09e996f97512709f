"""The runs in a folder or a namespace, a row each."""

import os
import shlex
import textwrap
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path

from arraynode.hosting.places.folder import EVENTS, PYTHON_MAP, STORE, UNNAMED_RUNS, RunFolder
from arraynode.hosting.places.place import Place
from arraynode.report.streams import describe
from arraynode.report.summary import headline

_UNITS = {"d": 86400, "h": 3600, "m": 60}
_COMMAND_LENGTH = 100


def rows_of_runs(parent: Path) -> list[list[str]]:
    places = [parent, *sorted(parent.iterdir()), *sorted(parent.glob(f"{UNNAMED_RUNS}/*"))]
    marks = (STORE, EVENTS, PYTHON_MAP)
    return [[str(path), *_cells(path)] for path in places if any(os.path.exists(path / m) for m in marks)]


def rows_of_resources(namespace: str | None, context: str | None) -> list[list[str]]:
    from arraynode.hosting.places.resource import ResourcePlace, connect, list_resources

    client, namespace = connect(namespace, context)
    rows = []
    with closing(client):
        for body in list_resources(client, namespace):
            rows.append(row := [f"arraynode/{body['metadata']['name']}"])
            try:
                place = ResourcePlace(client, body, reads_storage=False)
            except ValueError as error:
                row.append(f"unreadable: {error}")
                continue
            created = datetime.fromisoformat(body["metadata"]["creationTimestamp"])
            command = (body.get("status", {}).get("task") or body["spec"]).get("command") or ()
            row += _described(place, created.timestamp(), shlex.join(command))
    return rows


def _described(place: Place, since: float, command: str) -> list[str]:
    has_runner = place.has_runner() or bool(place.awaited_runner())
    return [
        headline(place, place.status, has_runner=has_runner),
        "live" if has_runner else "-",
        _age(time.time() - since),
        textwrap.shorten(command, _COMMAND_LENGTH, placeholder=" ..."),
    ]


def _cells(path: Path) -> list[str]:
    try:
        with closing((folder := RunFolder.open(path)).store):
            folder.catch_up()
            function = folder.settings.function
            command = f"{function.name}()" if function else shlex.join(folder.task.command)
            return _described(folder, (path / STORE).stat().st_mtime, command)
    except (ValueError, OSError) as error:
        return [f"unreadable: {describe(error)}"]


def _age(seconds: float) -> str:
    counts = (f"{seconds // length:.0f}{unit}" for unit, length in _UNITS.items() if seconds >= length)
    return next(counts, f"{max(seconds, 0):.0f}s")
