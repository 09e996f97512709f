"""A first and a last line round a task's output, by which a log that was rotated or cut is known.

Only a shell can print them: the one that the command starts with, or else that of the copilot's image, or
else the /bin/sh of the task's image. With none of these the task does not start.
"""

import posixpath
from collections.abc import Iterable, Iterator, Mapping

from arraynode.core.jobs import Verdict
from arraynode.executors.backend import JobFailed
from arraynode.executors.kubernetes.names import DOMAIN
from arraynode.executors.kubernetes.template import Template, literal
from arraynode.executors.kubernetes.with_copilot import add_static_shell
from copilot.job.failures import STILL_WRITING, WAIT_ADVICE
from copilot.pod.launch import script

MARKS_ANNOTATION = f"{DOMAIN}/log-marks"
NOT_FOUND = "arraynode: command not found:"
CUT_SHORT = f"arraynode: {STILL_WRITING}. {WAIT_ADVICE}"
NO_SHELL = "the image has no /bin/sh to check that an item's log is whole: give --copilot-image"

_IMAGES_SHELL = "/bin/sh"
_BY_IMAGES_SHELL = "by the image's shell"
_SHELLS = ("sh", "ash", "bash", "dash")
_MARK = "arraynode: the log of {pod} {does}\n"
_SCRIPT = """\
exec 2>&1
printf '{mark}' begins
list_processes
read_clock
_an_ours=$_an_processes _an_began=$_an_now _an_stopped=
trap '_an_woken=1 _an_stopped=1; kill $! 2>&-' TERM INT HUP QUIT
{program} "$@" &
_an_session={session}
while _an_woken=; wait $! 2>&-; _an_code=$?; [ "$_an_woken" ]; do :; done
[ $_an_code = 0 ] || exit $_an_code
await_printers || {{ [ "$_an_stopped" ] && exit 143; echo '{cut_short}'; exit 1; }}
printf '{mark}%{padding}s' ends ''
"""
_FIND_PROGRAM = f"""\
find_program "$1" || {{ echo "{NOT_FOUND} $1"; exit 127; }}
shift
"""
_PADDING_BYTES = 256 << 10
"""More than the pipes to the log hold. A runtime drops what is still in them soon after the exit."""


def add_marks(pod: Template, name: str, copilot_image: str | None, *, is_retry: bool) -> None:
    """Run the command under a shell. A retry pads its log, in case the last one was cut."""
    command = pod.task["command"]
    pod.annotations[MARKS_ANNOTATION] = "true"
    setup, session = script("program.sh") + _FIND_PROGRAM, "$$"
    if posixpath.basename(command[0]) in _SHELLS:
        shell, arguments, setup, program = [command[0]], command, "", '"$0"'
    elif copilot_image:
        busybox = add_static_shell(pod, copilot_image)
        shell, arguments, program = [busybox, "sh"], [busybox, *command], "exec_program"
        # `exec_program` gives the command a session of its own.
        setup, session = f"{setup}_an_box=$0\nkeep_odd_variables\n", "$!"
    else:
        shell, arguments, program = [_IMAGES_SHELL], [_IMAGES_SHELL, *command], "exec_from_image"
        pod.annotations[MARKS_ANNOTATION] = _BY_IMAGES_SHELL
    marking = _SCRIPT.format(
        mark=_MARK.format(pod=name, does="%s"),
        padding=_PADDING_BYTES * is_retry or "",
        program=program,
        session=session,
        cut_short=CUT_SHORT,
    )
    whole = script("leftovers.sh") + script("bare.sh") + setup + marking
    pod.task["command"] = [*shell, "-c", literal(whole), *arguments]


def lacks_shell(annotations: Mapping[str, str], start_error: str) -> bool:
    """Whether a task's container could not start for want of a shell that its command did not ask for."""
    return annotations.get(MARKS_ANNOTATION) == _BY_IMAGES_SHELL and _IMAGES_SHELL in start_error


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
    """Yield a growing log without its marks. Nothing is held back, as the kubelet sends whole lines."""
    for chunk in chunks:
        text, has_last, _ = chunk.partition(_MARK.format(pod=name, does="ends").encode())
        yield text.replace(first_line(name).encode(), b"")
        if has_last:
            return
