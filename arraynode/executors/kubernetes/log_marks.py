"""A first and a last line round a task's output, by which a log that was rotated or cut is known.

Only a shell can print them, and only a command that starts with one shows that the image has one.
"""

import posixpath
from collections.abc import Iterable, Iterator

from arraynode.core.jobs import Verdict
from arraynode.executors.backend import JobFailed
from arraynode.executors.kubernetes.names import DOMAIN
from arraynode.executors.kubernetes.template import Template, literal

MARKS_ANNOTATION = f"{DOMAIN}/log-marks"

_SHELLS = ("sh", "ash", "bash", "dash")
_MARK = "arraynode: the log of {pod} {does}\n"
_SCRIPT = """\
exec 2>&1
printf '{mark}' begins
trap '_an_woken=1; kill $! 2>&-' TERM INT HUP QUIT
"$0" "$@" &
while _an_woken=; wait $! 2>&-; _an_code=$?; [ "$_an_woken" ]; do :; done
[ $_an_code = 0 ] || exit $_an_code
printf '{mark}%{padding}s' ends ''
"""
_PADDING_BYTES = 256 << 10
"""More than the pipes to the log hold. A runtime drops what is still in them soon after the exit."""


def add_marks(pod: Template, name: str, *, is_retry: bool) -> None:
    """Run the task's shell under another of its kind. A retry pads its log, in case the last one was cut."""
    shell, *arguments = pod.task["command"]
    if posixpath.basename(shell) in _SHELLS:
        script = _SCRIPT.format(
            mark=_MARK.format(pod=name, does="%s"), padding=_PADDING_BYTES * is_retry or ""
        )
        pod.task["command"] = [shell, "-c", literal(script), shell, *arguments]
        pod.annotations[MARKS_ANNOTATION] = "true"


def first_line(name: str) -> str:
    return _MARK.format(pod=name, does="begins")


def between_marks(chunks: Iterable[bytes], name: str, *, must_be_whole: bool) -> Iterator[bytes]:
    first, last = first_line(name).encode(), _MARK.format(pod=name, does="ends").encode()
    held, has_first = b"", False
    for chunk in chunks:
        held += chunk
        if not has_first and first in held:
            held, has_first = held.replace(first, b"", 1), True
        held, has_last, _ = held.partition(last)
        if has_last:
            yield held
            if must_be_whole and not has_first:
                raise JobFailed(Verdict.PERMANENT, "its log was rotated: declare an --output")
            return
        # A mark may be split between chunks.
        yield held[: -len(first)]
        held = held[-len(first) :]
    yield held
    if must_be_whole:
        raise JobFailed(Verdict.SYSTEM, "the end of its log was lost")
