"""What one pod is to do. It travels as JSON in the copilot's command line."""

from collections.abc import Mapping, Sequence

from attrs import asdict, frozen

from copilot.formats.documents import compact_json, parse_document

VERSION = 1
SHARED_FOLDER = "/arraynode"
UID_VARIABLE = "ARRAYNODE_MAP_UID"
"""Set in the copilot's container. An older copilot would refuse a plan with one more field."""
SUCCESS_VARIABLE = "ARRAYNODE_FOLLOWS_SUCCESS"
"""Set there too, once an item of the map has succeeded."""
MAX_ATTEMPTS = 5000
"""The plan is one argument, and Linux allows an argument 128 KiB."""
TASK_LOST, SHARED_CAUSE, TRANSFER_FAILED, TIMED_OUT, STOPPED = 1, 2, 3, 4, 143
"""The exit codes of a copilot that gives up."""


@frozen(kw_only=True)
class PodPlan:
    prefix: str
    command: Sequence[str]
    outputs: Mapping[str, str]
    attempts: Sequence[Sequence[int]]
    """The index and number of each, in the order in which they run."""
    containers: Sequence[str]
    """Those that must succeed. The first runs `command`, and the others their own."""
    start_seconds: int
    """How long one container waits for another to start."""
    grace_seconds: int
    """How long a task that was told to stop may take."""
    timeout_seconds: float | None = None
    """How long each attempt's command may run."""
    storage_seconds: float = 600
    """How long storage may stay out of reach."""
    folder: str = SHARED_FOLDER

    def encode(self) -> str:
        return compact_json({"version": VERSION, **asdict(self, filter=lambda _, value: value is not None)})


def decode_plan(text: str) -> PodPlan:
    fields = parse_document(text.encode(), "the pod's plan", VERSION)
    del fields["version"]
    try:
        return PodPlan(**fields)
    except TypeError as error:
        raise ValueError(f"the pod's plan is damaged: {error}") from None
