"""The state of a file or folder on a disk. A mark is cheap to take, and content settles a difference."""

import hashlib
import os
import stat
import time
from collections.abc import Container, Iterator
from typing import NamedTuple

HASHED_BYTES = 256 << 20
"""The most bytes that are hashed. A larger file or folder is known only by its sizes and times of change."""
_SECOND_NS = 10**9
_TICK_NS = 20_000_000
_PIECE_BYTES = 1 << 20


class Stamp(NamedTuple):
    mark: str
    """A text that differs after any write, even a write that puts the old content back."""
    content: str
    """A digest that is the same for a copy. It is empty if the content is not known."""


UNKNOWN = Stamp("", "")
"""A stamp that matches nothing, so that a result with this stamp is stale."""
ABSENT = Stamp("absent", "absent")


class Sighting(NamedTuple):
    """One look at a file or folder, which reads no content."""

    mark: str
    changed_at: float = float("inf")
    """The time of the latest change, in seconds since 1970."""
    files: tuple[tuple[str, str, int, int], ...] = ()
    """The name, path, size and time of modification of each file. A lone file has no name."""
    content: str = ""
    """The content's digest, if it is known without a read, as from a bucket's ETag."""


def look(path: str, skipped: Container[str] | None = None) -> Sighting:
    """Look at a file. If `skipped` is given, the path may be a folder, and those names are left out."""
    try:
        facts = os.stat(path)
        if stat.S_ISREG(facts.st_mode):
            await_tick(facts)
            lone = ("", path, facts.st_size, facts.st_mtime_ns)
            return Sighting(mark_of(facts), facts.st_ctime, (lone,))
        if skipped is None or not stat.S_ISDIR(facts.st_mode):
            return Sighting(ABSENT.mark)
        found = list(_walk(path, "", skipped, (facts,)))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return Sighting(UNKNOWN.mark if skipped is not None and os.path.isdir(path) else ABSENT.mark)
    except OSError:
        return Sighting(UNKNOWN.mark if os.path.lexists(path) else ABSENT.mark)
    await_tick(latest := max((facts, *(each for _, _, each in found)), key=lambda each: each.st_ctime_ns))
    files = [(name, each_path, each) for name, each_path, each in found if stat.S_ISREG(each.st_mode)]
    marks = [(name, mark_of(each) if stat.S_ISREG(each.st_mode) else "") for name, _, each in found]
    listed = tuple((name, each_path, each.st_size, each.st_mtime_ns) for name, each_path, each in files)
    return Sighting(_digest(ascii(marks).encode()), latest.st_ctime, listed)


def mark_of(facts: os.stat_result) -> str:
    return f"{facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns} {facts.st_ino}"


def await_tick(facts: os.stat_result) -> None:
    """Wait until the disk's clock has moved on, since a write within the same tick would keep the mark."""
    tick_ns = _TICK_NS if facts.st_ctime_ns % _SECOND_NS else 2 * _SECOND_NS
    # A time that is further off than any tick comes from a clock that is not ours.
    if 0 < (wait_ns := facts.st_ctime_ns + tick_ns - time.time_ns()) <= 2 * _SECOND_NS:
        time.sleep(wait_ns / _SECOND_NS)


def content_of(sighting: Sighting) -> str:
    """Return a digest of what was seen, or "" if it cannot be read or has been written to since."""
    if sighting.content or sighting.mark in (ABSENT.mark, UNKNOWN.mark):
        return sighting.content or sighting.mark
    if sum(size for _, _, size, _ in sighting.files) > HASHED_BYTES:
        return "large " + _digest(ascii([(name, *rest) for name, _, *rest in sighting.files]).encode())
    try:
        digests = [(name, _digest_of_file(path, size, at)) for name, path, size, at in sighting.files]
    except OSError:
        return ""
    if not all(digest for _, digest in digests):
        return ""
    return digests[0][1] if [name for name, _ in digests] == [""] else _digest(ascii(digests).encode())


def lines_added(before: Stamp, now: Sighting) -> int:
    """Return how many whole lines a file has gained at its end, or 0 if it has changed in any other way."""
    size = before.mark.partition(" ")[0]
    if not (size.isdecimal() and len(now.files) == 1 and int(size) < now.files[0][2] <= HASHED_BYTES):
        return 0
    try:
        with open(now.files[0][1], "rb") as file:
            start = file.read(int(size))
            return file.read().count(b"\n") if _digest(start) == before.content else 0
    except OSError:
        return 0


def _walk(
    folder: str, above: str, skipped: Container[str], outer: tuple[os.stat_result, ...]
) -> Iterator[tuple[str, str, os.stat_result]]:
    """Yield the name, path and facts of all below a folder. Links are followed, as a task follows them."""
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if name in skipped or path in skipped or not os.path.exists(path):
            continue
        yield above + name, path, (facts := os.stat(path))
        if stat.S_ISDIR(facts.st_mode) and not any(os.path.samestat(facts, each) for each in outer):
            yield from _walk(path, f"{above}{name}/", skipped, (*outer, facts))


def _digest_of_file(path: str, size: int, modified_ns: int) -> str:
    digest, file = hashlib.sha256(), os.open(path, os.O_RDONLY)
    try:
        left = size
        while left > 0 and (piece := os.read(file, min(left, _PIECE_BYTES))):
            digest.update(piece)
            left -= len(piece)
        after = os.fstat(file)
    finally:
        os.close(file)
    return digest.hexdigest()[:32] if (after.st_size, after.st_mtime_ns) == (size, modified_ns) else ""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
