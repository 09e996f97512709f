"""Another map, whose outputs are this run's items."""

import os
import time
from collections.abc import Callable, Collection, Mapping

from arraynode.core.spec import ArraySpec
from arraynode.core.upstream import Outputs
from arraynode.hosting.places.folder import STORE, RunFolder
from arraynode.hosting.places.place import Place
from arraynode.hosting.places.refs import Ref, open_address
from arraynode.hosting.stores import lock
from arraynode.hosting.stores.store import LOOK_SECONDS
from arraynode.items.names import LONE_INPUT
from arraynode.storage.prefix.owner import is_vacant
from arraynode.storage.results.publish_names import STDOUT

SET_UP_SECONDS = 10.0
_WATCH_SECONDS = 1.0


def open_when_set_up(ref: Ref, say: Callable[[str], None]) -> Place:
    """Open the upstream run, after waiting for its set-up: runs started together come up in any order."""
    if (path := ref.folder) is None:
        if not ((status := (place := ref.open()).status).size or status.done):
            say(f"waiting: {ref.text} has not begun")
        while not ((status := place.status).size or status.done):
            time.sleep(LOOK_SECONDS)
        place.check_data()
        return place
    deadline = None
    while True:
        if path.is_dir() and not is_vacant(os.fspath(path)):
            has_runner = lock.is_locked(path)
            if not has_runner or ((path / STORE).is_file() and _has_its_items(RunFolder(path), deadline)):
                break
        elif path.is_file() or (deadline and time.monotonic() > deadline):
            break
        if deadline is None:
            deadline = time.monotonic() + SET_UP_SECONDS
            say(f"waiting: {path} is not set up yet")
        time.sleep(LOOK_SECONDS)
    return RunFolder.open(path)


def _has_its_items(folder: RunFolder, deadline: float | None) -> bool:
    """Return whether the folder is set up. A map that is done counts only after the deadline, because its
    runner may be about to bring it up to date.
    """
    is_overdue = deadline is not None and time.monotonic() > deadline
    return folder.store.is_set_up() and (is_overdue or not folder.status.done)


def outputs_of(place: Place, wanted: Collection[str]) -> dict[str, Outputs]:
    """Return references to the map's outputs, by the name of the input that each gives another map."""
    if place.settings.function:
        raise ValueError(
            f"--items-from: {place.ref} holds the results of a Python function, which have no types"
        )
    spec, outputs = place.spec, place.task.outputs
    if spec.agent and not outputs:
        raise ValueError(f"--items-from: {place.ref} declares no outputs, and its agents print nothing")
    (names, types), size = inputs_from(outputs, wanted), None if spec.open else spec.size
    return {
        name: Outputs(uid=spec.uid, name=output, type=types[name], size=size, folder=place.address)
        for name, output in names.items()
    }


def inputs_from(outputs: Mapping[str, str], wanted: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return each input's output, and each input's type. A map with no outputs passes on its stdout."""
    if outputs:
        return {name: name for name in outputs}, dict(outputs)
    name = STDOUT if STDOUT in wanted else LONE_INPUT
    return {name: STDOUT}, {name: "str"}


def open_upstream(spec: ArraySpec) -> Place | None:
    """Open the run that the map's items come from, if any. Raises ValueError if that run is gone."""
    if (upstream := next(iter(spec.upstreams.values()), None)) is None:
        return None
    try:
        folder = open_address(upstream.folder)
    except ValueError as error:
        raise ValueError(f"this run's items come from another, and {error}") from None
    if folder.spec.uid != upstream.uid:
        raise ValueError(
            f"{upstream.folder} now holds another run than the one that this run's items come from"
        )
    return folder


def why_waiting(spec: ArraySpec) -> str:
    """Return advice if nobody drives the upstream map, or else "". Raises ValueError if that map is gone."""
    folder = open_upstream(spec)
    if folder is None or folder.has_runner() or folder.status.done:
        return ""
    if folder.was_detached:  # The runner may be queued on a cluster, which must not be asked this often.
        return f"the upstream run has no runner now. To see why: arraynode status {folder.ref}"
    return f"the upstream run is stopped. To go on with it: arraynode resume {folder.ref}"


class UpstreamWatch:
    """Says once that the upstream has stopped. Each look reopens the store, whose file may be gone."""

    def __init__(self, spec: ArraySpec, say: Callable[[str], None]) -> None:
        self._spec, self._say = spec, say
        self._said, self._due = "", 0.0

    def look(self) -> None:
        if time.monotonic() >= self._due:
            if (why := why_waiting(self._spec)) not in ("", self._said):
                self._say(f"waiting: {why}")
            self._said, self._due = why, time.monotonic() + _WATCH_SECONDS
