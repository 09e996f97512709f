"""A first and a last line round a task's output, by which a log that was rotated or cut is known.

Only a shell can print them: the one that the command starts with, or else that of the copilot's image.
"""

import functools
import logging
import posixpath
from collections.abc import Iterable, Iterator

from arraynode.core.jobs import Verdict
from arraynode.executors.backend import JobFailed
from arraynode.executors.kubernetes.names import DOMAIN
from arraynode.executors.kubernetes.template import Template, literal
from arraynode.executors.kubernetes.with_copilot import add_static_shell
from copilot.pod.launch import script

log = logging.getLogger(__name__)

MARKS_ANNOTATION = f"{DOMAIN}/log-marks"
NOT_FOUND = "arraynode: command not found:"

_SHELLS = ("sh", "ash", "bash", "dash")
_MARK = "arraynode: the log of {pod} {does}\n"
_SCRIPT = """\
exec 2>&1
printf '{mark}' begins
trap '_an_woken=1; kill $! 2>&-' TERM INT HUP QUIT
{program} "$@" &
while _an_woken=; wait $! 2>&-; _an_code=$?; [ "$_an_woken" ]; do :; done
[ $_an_code = 0 ] || exit $_an_code
printf '{mark}%{padding}s' ends ''
"""
_FIND_PROGRAM = f"""\
_an_box=$0
find_program "$1" || {{ echo "{NOT_FOUND} $1"; exit 127; }}
shift
keep_odd_variables
"""
_PADDING_BYTES = 256 << 10
"""More than the pipes to the log hold. A runtime drops what is still in them soon after the exit."""


def add_marks(pod: Template, name: str, copilot_image: str | None, *, is_retry: bool) -> None:
    """Run the command under a shell, if there is one. A retry pads its log, in case the last one was cut."""
    command = pod.task["command"]
    mark, padding = _MARK.format(pod=name, does="%s"), _PADDING_BYTES * is_retry or ""
    if posixpath.basename(command[0]) in _SHELLS:
        marking = _SCRIPT.format(mark=mark, padding=padding, program='"$0"')
        pod.task["command"] = [command[0], "-c", literal(marking), *command]
    elif copilot_image:
        marking = script("program.sh") + _FIND_PROGRAM
        marking += _SCRIPT.format(mark=mark, padding=padding, program="exec_program")
        busybox = add_static_shell(pod, copilot_image)
        pod.task["command"] = [busybox, "sh", "-c", literal(marking), busybox, *command]
    else:
        _warn_of_no_marks()
        return
    pod.annotations[MARKS_ANNOTATION] = "true"


@functools.cache
def _warn_of_no_marks() -> None:
    log.warning(
        "arraynode: an item's stdout is its pod's log, and may be cut unnoticed if it is large. "
        "To have it checked, give --copilot-image or start the command with sh -c"
    )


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


def without_marks(chunks: Iterable[bytes], name: str) -> Iterator[bytes]:
    """For a log that is watched as it grows, so nothing is held back. The kubelet sends a line whole."""
    for chunk in chunks:
        text, has_last, _ = chunk.partition(_MARK.format(pod=name, does="ends").encode())
        yield text.replace(first_line(name).encode(), b"")
        if has_last:
            return
