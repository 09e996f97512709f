"""Making a run folder, or finding that it holds the same map already.

The store is written first and whole, and says when the rest is there. Every later step can be
repeated, so a set-up that was killed at any point is finished by the next.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from attrs import evolve

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.hosting.places.folder import STORE, RunFolder
from arraynode.hosting.settings.record import (
    OTHER_COMMAND,
    OTHER_ENV,
    OTHER_IMAGE,
    OTHER_ITEMS,
    Description,
    RunSettings,
)
from arraynode.hosting.stores import lock
from arraynode.hosting.stores.folder import FolderStore
from arraynode.hosting.stores.store import SavedMap, update
from arraynode.items.sources import Items
from arraynode.storage.arrivals.stream import check_replay
from arraynode.storage.inputs.staging import OtherRun, given_table
from arraynode.storage.prefix import owner
from copilot import storage
from copilot.formats.layout import SOURCES_FOLDER
from copilot.storage import remove_if_empty

_RETRY_ARGUMENTS = {
    OTHER_COMMAND: "-- NEW COMMAND",
    OTHER_IMAGE: "--image IMAGE",
    OTHER_ENV: "--env NAME=VALUE",
}


@contextmanager
def start(path: Path, spec: ArraySpec, settings: RunSettings, items: Items) -> Iterator[RunFolder]:
    """Yield the map's folder, locked and set up. If the map is refused, everything is left as it was."""
    with ExitStack() as held:
        with ExitStack() as undo:
            _make_folders(path, undo)
            _hold(lock.locked(path), held, undo)
            if not (path / STORE).exists():
                _create_store(path, SavedMap(spec=spec, status=Status.initial(spec), settings=settings), undo)
            folder = RunFolder(path)
            undo.callback(folder.store.close)  # NFS keeps a deleted file in its folder while it is open.
            folder.check_commands()
            spec, settings = settings.with_retries_of(spec, (folder.spec, folder.settings))
            refuse_other_map(folder, spec, settings)
            if folder.store.is_set_up():
                storage.note_login_has_worked(folder.prefix)
                folder.check_data()
                folder.check_resumable()
                held.enter_context(folder.prefix_taken())
            else:
                _take_prefix(folder, held, undo)
                _fill(folder, items, undo)
            update(
                folder.store, folder.uid, lambda saved: _with_policy(saved or folder.saved, spec, settings)
            )
            undo.pop_all()
        yield folder


def refuse_other_map(folder: RunFolder, spec: ArraySpec, settings: RunSettings) -> None:
    if difference := _difference(folder, spec, settings):
        raise _refusal(folder, difference)


def earlier_description(path: Path) -> Description | None:
    with suppress(ValueError):  # `start` will report the damage.
        if (path / STORE).is_file():
            return (folder := RunFolder(path)).spec, folder.settings
    return None


def replayed(folder: RunFolder, rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Check a stream against the rows that the folder has stored, and return the stream from its start."""
    status, task = folder.status, folder.task
    try:
        check_replay(folder.spec, status, islice(rows, status.size if status.open else None))
    except ValueError as error:
        raise _refusal(folder, f"{OTHER_ITEMS} ({error})") from None
    stored = islice(given_table(folder.prefix, task).rows(), status.size)
    return chain(({name: row[name] for name in row if name not in task.constants} for row in stored), rows)


def has_other_items(saved: SavedMap, spec: ArraySpec, settings: RunSettings) -> bool:
    kept = saved.spec
    return (settings.items_digest, spec.size, spec.open) != (
        saved.settings.items_digest,
        kept.size,
        kept.open,
    )


def _difference(folder: RunFolder, spec: ArraySpec, settings: RunSettings) -> str | None:
    """Return how the map differs from the folder's. Other items count only until the folder is set up, since
    from then on it can be brought up to date.
    """
    kept = folder.settings
    if (difference := kept.difference(folder.spec, (spec, settings))) not in (None, OTHER_ITEMS):
        return difference
    if not folder.store.is_set_up():
        return difference
    # From another folder, the same relative paths may name other files. Only a record of sources can tell.
    reads_files = any(kind.has_files for kind in folder.task.signature.inputs.values())
    is_elsewhere = kept.cwd != settings.cwd and os.path.isdir(kept.cwd)
    if reads_files and is_elsewhere and not storage.has_folder(storage.join(folder.prefix, SOURCES_FOLDER)):
        return f"the input files of {kept.cwd}"
    return None


def _refusal(folder: RunFolder, difference: str) -> OtherRun:
    advice, quoted = "use another --dir for this one", folder.ref
    if (arguments := _RETRY_ARGUMENTS.get(difference)) and folder.store.is_set_up():
        abort = "" if folder.status.done else f"arraynode abort {quoted} && "
        advice += f", or keep its results and run the rest: {abort}arraynode retry {quoted} {arguments}"
    else:
        advice += " (runs that share a --cache reuse each other's results)"
    return OtherRun(f"{folder.path} holds a run with {difference}: {advice}")


def _make_folders(path: Path, undo: ExitStack) -> None:
    if path.exists() and not path.is_dir():
        raise ValueError(f"{path} is a file, and a folder is needed there")
    for missing in reversed([place for place in (path, *path.parents) if not place.exists()]):
        missing.mkdir(exist_ok=True)
        undo.callback(remove_if_empty, missing)


def _create_store(path: Path, saved: SavedMap, undo: ExitStack) -> None:
    if not owner.is_vacant(os.fspath(path)):
        raise ValueError(
            f"{path} is not empty and is not a run folder (it has no {STORE}): use another --dir"
        )
    FolderStore.create(path / STORE, saved)
    undo.callback(_remove_contents, path, last=STORE)


def _take_prefix(folder: RunFolder, held: ExitStack, undo: ExitStack) -> None:
    if storage.is_local(folder.prefix):
        _make_folders(Path(folder.prefix), undo)
    _hold(folder.prefix_taken(), held, undo)


def _hold(taken: AbstractContextManager[None], held: ExitStack, undo: ExitStack) -> None:
    """Take a lock that an undo also releases, because the lock's file must go before its folder can."""
    own = held.enter_context(ExitStack())
    own.enter_context(taken)
    undo.callback(own.close)


def _fill(folder: RunFolder, items: Items, undo: ExitStack) -> None:
    try:
        folder.open_sink().close()
        uploads, digest = folder.settings.traits.needs_uploads, folder.settings.items_digest
        if folder.spec.has_late_rows:
            owner.claim_and_stage(folder.spec, None, uploads=uploads)
        else:
            owner.claim_and_stage(folder.spec, items, uploads=uploads, items_digest=digest)
    except BaseException as error:
        if storage.is_local(folder.prefix) or isinstance(error, ValueError):
            undo.callback(_give_up, folder.prefix, folder.spec.uid)
        else:
            # Only this folder can go on with what has been uploaded, so the folder stays.
            undo.pop_all()
        raise
    folder.store.mark_set_up()


def _give_up(place: str, uid: str) -> None:
    """Give up the prefix. Storage that refused the set-up may refuse again, which must not hide the cause."""
    with suppress(PermissionError, FileNotFoundError):
        owner.give_up(place, uid)


def _with_policy(saved: SavedMap, spec: ArraySpec, settings: RunSettings) -> SavedMap:
    """Return the map with the policy of `spec`. A map that is done keeps its policy, but still takes the
    items, since an upstream's folder may have moved.
    """
    kept = saved.spec
    if has_other_items(saved, spec, settings):
        return saved
    if saved.status.done:
        spec = evolve(kept, items=spec.items)
    spec = evolve(spec, name=kept.name, uid=kept.uid, suspend=kept.suspend or spec.suspend)
    spec = evolve(spec, abort_items=spec.abort_items or kept.abort_items)
    return (
        saved if (spec, settings) == (kept, saved.settings) else evolve(saved, spec=spec, settings=settings)
    )


def _remove_contents(path: Path, *, last: str) -> None:
    """Empty a folder that we found empty. The file that marks it as ours goes last, in case of a kill."""
    for entry in sorted(path.iterdir(), key=lambda entry: entry.name == last):
        if entry.is_dir():
            shutil.rmtree(entry)
        elif entry.name != storage.LOCK_FILE:
            entry.unlink()
