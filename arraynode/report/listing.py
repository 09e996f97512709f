"""The runs in a folder, a row each."""

import os
import shlex
import textwrap
import time
from contextlib import closing
from pathlib import Path

from arraynode.hosting.folder import EVENTS, PYTHON_MAP, STORE, UNNAMED_RUNS, RunFolder
from arraynode.report.streams import describe
from arraynode.report.summary import headline

_UNITS = {"d": 86400, "h": 3600, "m": 60}
_COMMAND_LENGTH = 100


def rows_of_runs(parent: Path) -> list[list[str]]:
    places = [parent, *sorted(parent.iterdir()), *sorted(parent.glob(f"{UNNAMED_RUNS}/*"))]
    marks = (STORE, EVENTS, PYTHON_MAP)
    return [[str(path), *_cells(path)] for path in places if any(os.path.exists(path / m) for m in marks)]


def _cells(path: Path) -> list[str]:
    try:
        with closing((folder := RunFolder.open(path)).store):
            has_runner, plan = folder.has_runner(), folder.plan
            command = f"{plan.function.name}()" if plan.function else shlex.join(plan.task.command)
            return [
                headline(folder, folder.status, has_runner=has_runner),
                "live" if has_runner else "-",
                _age(time.time() - (path / STORE).stat().st_mtime),
                textwrap.shorten(command, _COMMAND_LENGTH, placeholder=" ..."),
            ]
    except (ValueError, OSError) as error:
        return [f"unreadable: {describe(error)}"]


def _age(seconds: float) -> str:
    counts = (f"{seconds // length:.0f}{unit}" for unit, length in _UNITS.items() if seconds >= length)
    return next(counts, f"{max(seconds, 0):.0f}s")
