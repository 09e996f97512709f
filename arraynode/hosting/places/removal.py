"""Removing a run: only what the run wrote, and only once nothing of it runs."""

import os
import re
from contextlib import closing
from pathlib import Path

from arraynode.hosting.places.folder import EVENTS, PYTHON_MAP, RUNNER_LOG, STORE, RunFolder
from arraynode.hosting.places.refs import Ref
from arraynode.hosting.stores import lock
from arraynode.storage.inputs.staging import OtherRun
from arraynode.storage.prefix.owner import check_owner
from arraynode.storage.prefix.removal import SQLITE_SUFFIX, remove_data, remove_own, remove_unclaimed
from copilot import storage
from copilot.storage import DRAFT, remove_if_empty

_OF_A_RUN = rf"{DRAFT}|{re.escape(EVENTS)}{SQLITE_SUFFIX}|work/(arraynode-[0-9a-f]{{24}}(-checkpoints)?/.*)?"
_OF_A_RUN += f"|{re.escape(RUNNER_LOG)}"
_OF_A_FUNCTION = rf"{DRAFT}|[0-9a-f]{{32}}\.results|data/(\d+\.calls|[0-9a-f]{{32}}/.*)?"


def remove(ref: Ref, *, data: bool) -> list[str]:
    """Remove a map, and return notes on what stays. Data goes first, so a refusal leaves the resource."""
    if folder := ref.folder:
        return remove_run(folder, data=data)
    if not (status := (place := ref.open()).status).done:
        raise ValueError(f"{ref.text} has not ended: `arraynode abort {place.ref}` ends it")
    if not (data or ref.resource_name):
        raise ValueError(f"{ref.text} is a prefix, which holds nothing but data: add --data")
    has_data = (status.size or status.claim or not ref.resource_name) and (
        not data or storage.names_in(place.prefix)
    )
    notes = [f"its data stays in {place.prefix}"] if has_data and not data else []
    if has_data and data and not remove_unclaimed(place.prefix, status):
        place.check_data()
        check_owner(place.prefix, place.uid)
        remove_data(place.spec, status)
        if storage.is_local(place.prefix):
            remove_if_empty(place.prefix)
        notes = (
            [f"{place.prefix} stays, with files that are not the run's"]
            if storage.names_in(place.prefix)
            else []
        )
    place.delete()
    return notes


def remove_run(path: Path, *, data: bool) -> list[str]:
    """Remove a run folder, and with `data` an output prefix that lies elsewhere. Return notes on what stays.

    The files that make the folder a run go last, so that a removal that was stopped can be repeated.
    """
    if path.is_symlink():
        raise ValueError(f"{path} is a link: name the run folder itself, {path.resolve()}")
    if not ((is_function := (path / PYTHON_MAP).is_file()) or (path / STORE).is_file()):
        raise ValueError(f"{path} is not a run folder: it has no {STORE}")
    home, outside = path.resolve(), None
    with lock.locked(path, to_remove=True):
        if (path / STORE).is_file():
            with closing((folder := RunFolder(path)).store):
                _refuse_jobs_left(folder)
                folder.dismiss_runner()
                outside = (_remove_jobs if is_function else _remove_prefix)(folder, data=data)
        remove_own(home, re.compile(_OF_A_FUNCTION if is_function else _OF_A_RUN, re.DOTALL).fullmatch)
        for name in (f"{STORE}-journal", STORE, PYTHON_MAP):
            (home / name).unlink(missing_ok=True)
    remove_if_empty(home)
    kept = [place for place in (os.fspath(home), data and outside) if place and storage.names_in(place)]
    notes = [f"{place} stays, with files that are not the run's" for place in kept]
    return [*notes, f"its data stays in {outside}"] if outside and not data else notes


def _refuse_jobs_left(folder: RunFolder) -> None:
    if folder.settings.traits.outlives_host and folder.status.has_begun and not folder.status.done:
        abort = f"arraynode abort {folder.ref}"
        raise ValueError(f"{folder.path} has not ended, and may still have pods or jobs: `{abort}` ends them")


def _remove_jobs(folder: RunFolder, *, data: bool) -> str | None:
    """Return the prefix of a function's jobs, which is the map's alone. With `data`, remove the prefix."""
    if not (root := folder.settings.function and folder.settings.function.jobs_root):
        return None
    prefix = storage.join(root, folder.spec.uid)
    if data:
        storage.remove(prefix)
    return prefix


def _remove_prefix(folder: RunFolder, *, data: bool) -> str | None:
    """Remove the prefix if it is inside the folder or `data` is set. Return it if it lies elsewhere."""
    prefix, home = folder.prefix, folder.home.resolve()
    place = Path(storage.local_path(prefix)).resolve() if storage.is_local(prefix) else None
    is_inside = place is not None and place.is_relative_to(home)
    if (is_inside or data) and storage.names_in(prefix):
        with folder.prefix_taken(to_remove=True):
            try:
                check_owner(prefix, folder.spec.uid)
            except ValueError as error:
                # In the run's own folder, data whose owner is lost can be no other run's.
                if isinstance(error, OtherRun) or not is_inside:
                    raise ValueError(f"nothing is removed: {error}") from error
            remove_data(folder.spec, folder.status)
        for each in (place, *place.parents) if place else ():
            if each == place or (each.is_relative_to(home) and each != home):
                remove_if_empty(each)
    return None if is_inside else prefix
