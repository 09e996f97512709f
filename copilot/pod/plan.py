"""What one pod is to do. It travels as JSON in the copilot's command line."""

from collections.abc import Mapping, Sequence

from attrs import asdict, field, frozen

from copilot.formats.documents import compact_json, parse_document
from copilot.pod.plan_v1 import fields_in_environment

VERSION, USUAL_VERSION = 5, 4
"""Only a plan whose timeout is a placeholder has the newest version, so that older images read the others."""
SHARED_FOLDER = "/arraynode"
MAX_ATTEMPTS = 5000
"""The plan is one argument, and Linux allows an argument 128 KiB."""
TASK_LOST, SHARED_CAUSE, TRANSFER_FAILED, TIMED_OUT, STOPPED = 1, 2, 3, 4, 143
"""The exit codes of a copilot that gives up."""
UNREADABLE_PLAN = "the copilot's image does not match this arraynode"
"""Every release's copilot gives up with these words on a plan that is too new for it."""


@frozen(kw_only=True)
class PodPlan:
    prefix: str
    command: Sequence[str]
    outputs: Mapping[str, str]
    attempts: Sequence[Sequence[int]]
    """The index and number of each attempt, in the order in which they run."""
    containers: Sequence[str]
    """The containers that must succeed. The first runs `command`, and the others run their own commands."""
    start_seconds: int
    """How long one container waits for another to start."""
    grace_seconds: int
    """How long a task that was told to stop may take."""
    uid: str | None = None
    """The map's uid, with which the copilot signs its records."""
    follows_success: bool = False
    """Whether an item of the map has succeeded, so that a login that is refused is waited for."""
    timeout_seconds: float | str | None = None
    """How long each attempt's command may run."""
    storage_seconds: float = 600
    """How long storage may stay out of reach."""
    folder: str = SHARED_FOLDER
    worker: int | None = None
    """The pod's number, if it is a worker. Its attempts and their timeout then come from its orders."""
    life_seconds: int | None = None
    """How long after its start Kubernetes ends a worker's pod."""
    slots: int = 1
    """How many attempts run at once."""
    slot_variables: Mapping[str, str] = field(factory=dict)
    """The task's variables whose values hold `{{slot}}`."""
    function: str | None = None
    """The digest of the function that takes the place of `command`."""
    version: int = field(default=VERSION, eq=False)
    """The version that this plan was read from."""

    def encode(self) -> str:
        version = VERSION if isinstance(self.timeout_seconds, str) else USUAL_VERSION
        return compact_json(asdict(self, filter=lambda _, value: value is not None) | {"version": version})


def decode_plan(text: str) -> PodPlan:
    fields = parse_document(text.encode(), "the pod's plan", VERSION, oldest=1)
    if fields["version"] == 1:
        fields |= fields_in_environment()
    try:
        return PodPlan(**fields)
    except TypeError as error:
        raise ValueError(f"the pod's plan is damaged: {error}") from None
