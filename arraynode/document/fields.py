"""The ArrayNode and SlotPool resources. The CRDs and the checks of a document come from these classes."""

from collections.abc import Mapping
from typing import Any, Literal

from attrs import field, frozen

from arraynode.core.agent import AgentOptions
from arraynode.core.generations import next_generation
from arraynode.core.ranges import RANGES, indexes_in
from arraynode.core.settings import about
from arraynode.core.spec import MAX_ITEMS, Policy
from arraynode.core.status import Status
from arraynode.document.checking import checked
from arraynode.document.schema import ItemQuantity, JsonObject, Quantity, from_json, schema_of
from arraynode.document.schema import to_json as to_json

GROUP = "arraynode.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
MAX_RESOURCE_ITEMS = 1_000_000
MAX_ERRORS = 10
TASK_FIELDS = ("command", "image", "env", "resources", "maxMemory", "retries", "noRetryOn", "timeoutSeconds")
"""What a retry may change. A generation keeps the values that it began with, in `status.task`."""

PhaseName = Literal["Pending", "Running", "Gathering", "Succeeded", "Failed", "Aborted"]

_OBJECT_NAME = {"pattern": r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", "maxLength": 253}
_INT32 = {"minimum": 0, "maximum": 2**31 - 1}
_POD_FIELDS = ("image", "resources", "maxMemory", "secrets", "podTemplate", "interruptible")


@frozen(kw_only=True)
class ItemSource:
    """Where the items come from."""

    file: str | None = field(
        default=None,
        metadata=about("A sheet, JSON, JSON Lines, Parquet, or a file of plain lines.", minLength=1),
    )
    range: int | None = field(
        default=None,
        metadata=about("The numbers from 0 up to this one, which is left out.", minimum=0, maximum=MAX_ITEMS),
    )
    glob: str | None = field(
        default=None, metadata=about("The files that match, sorted; ** spans folders.", minLength=1)
    )
    values: Any = field(
        default=None, metadata=about("A list of values or of objects, or an object of equally long lists.")
    )
    product: JsonObject | None = field(
        default=None, metadata=about("A list for each name. The items are every combination.")
    )
    files: tuple[str, ...] | None = field(
        default=None, metadata=about("Several files with the same inputs, one after another.", minItems=1)
    )
    globs: tuple[str, ...] | None = field(
        default=None, metadata=about("Several globs, one after another. A file counts once.", minItems=1)
    )
    from_: str | None = field(
        default=None,
        metadata=about("Another ArrayNode of this namespace, whose outputs are the items.", **_OBJECT_NAME),
    )
    no_header: bool | None = field(
        default=None, metadata=about("A sheet has no header. Its inputs are column_1, column_2 and so on.")
    )
    comment: str | None = field(
        default=None, metadata=about("Lines of a file that start with this are skipped.", maxLength=1)
    )
    null_separated: bool | None = field(
        default=None, metadata=about("A file's items are separated by NULs, as find -print0 writes them.")
    )

    @property
    def all_files(self) -> tuple[str, ...]:
        return self.files or (() if self.file is None else (self.file,))

    @property
    def all_globs(self) -> tuple[str, ...]:
        return self.globs or (() if self.glob is None else (self.glob,))


READING = ("no_header", "comment", "null_separated")
_CROSSABLE = [{"required": [name]} for name in ("file", "files", "glob", "globs")]
_ONE_SOURCE = [
    *_CROSSABLE,
    {"required": ["range"]},
    {"required": ["values"]},
    {"required": ["from"]},
    {"required": ["product"], "not": {"anyOf": _CROSSABLE}},
]


@frozen(kw_only=True)
class MapDocumentSpec(Policy):
    """What to run for which items. A change to the task takes effect at the next retry."""

    items: ItemSource = field(
        metadata=about(
            "Where the items come from: one source, or files or globs crossed with a product.",
            oneOf=_ONE_SOURCE,
        )
    )
    command: tuple[str, ...] | None = field(
        default=None,
        metadata=about(
            "The program and its arguments, with {{placeholders}}. Optional with agent.", minItems=1
        ),
    )
    agent: AgentOptions | None = field(
        default=None, metadata=about("Run each item on an agent, not in a pod.")
    )
    inputs: Mapping[str, str] = field(
        factory=dict, metadata=about("Types of inputs by name, such as int or list[file].")
    )
    outputs: Mapping[str, str] = field(
        factory=dict, metadata=about("The type of each output that the command writes.")
    )
    constants: JsonObject = field(factory=dict, metadata=about("Inputs that every item gets whole."))
    output_prefix: str | None = field(
        default=None, metadata=about("Where the results go, if not under the default prefix.", minLength=1)
    )
    cache: str | None = field(
        default=None, metadata=about("Where results are kept for any map to reuse.", minLength=1)
    )

    image: str | None = field(
        default=None, metadata=about("The image that has the command, unless podTemplate names it.")
    )
    resources: Mapping[str, ItemQuantity] = field(
        factory=dict,
        metadata=about(
            "What each pod asks for: cpu, memory, nvidia.com/gpu. {{NAME}} takes it from an input."
        ),
    )
    max_memory: Quantity | None = field(
        default=None, metadata=about("An item that is killed for memory gets double, up to this.")
    )
    env: Mapping[str, str] = field(factory=dict, metadata=about("Environment variables of the command."))
    secrets: tuple[str, ...] = field(
        default=(), metadata=about("Secrets as variables: NAME for all keys, or VARIABLE=NAME/KEY.")
    )
    pod_template: JsonObject | None = field(
        default=None, metadata=about("The metadata and spec that each pod starts from.")
    )
    copilot_image: str | None = field(
        default=None, metadata=about("The image that moves files, if not the controller's.")
    )
    storage_secret: str | None = field(
        default=None, metadata=about("The Secret with the S3 keys, if not the controller's.", **_OBJECT_NAME)
    )
    pool: str | None = field(
        default=None,
        metadata=about("A SlotPool of this namespace, in which each pod takes a slot.", **_OBJECT_NAME),
    )

    abort: bool = field(
        default=False, metadata=about("Ends the map, and keeps the resource and its results.")
    )
    retry: int = field(
        default=0, metadata=about("A counter. Raise it to run again what did not succeed.", **_INT32)
    )
    retry_only: str | None = field(
        default=None, metadata=about("Each retry runs just these items, such as 3,7-9.", **RANGES)
    )
    retry_force: bool = field(
        default=False, metadata=about("Each retry runs the items of retryOnly even if they succeeded.")
    )
    active_deadline_seconds: int | None = field(
        default=None,
        metadata=about("Fail the map this long after status.startTime.", **_INT32 | {"minimum": 1}),
    )
    ttl_seconds_after_finished: int | None = field(
        default=None, metadata=about("Delete the resource this long after it ends. Data stays.", **_INT32)
    )


@frozen(kw_only=True)
class Condition:
    """One fact about a resource, for `kubectl wait`."""

    type: str = field(metadata=about("What the condition is about."))
    status: Literal["True", "False", "Unknown"] = field(metadata=about("Whether it holds."))
    reason: str = field(default="", metadata=about("Why, in one word."))
    message: str = field(default="", metadata=about("Why, in a sentence."))
    last_transition_time: str | None = field(
        default=None, metadata=about("When the status last changed.", format="date-time")
    )
    observed_generation: int | None = field(
        default=None, metadata=about("The generation that it was judged from.")
    )


@frozen(kw_only=True)
class UpstreamLink:
    """The map that spec.items.from named when this one began."""

    uid: str = field(metadata=about("Its uid. A later resource of its name is another map."))
    output_prefix: str = field(metadata=about("Where its results are."))
    total: int = field(metadata=about("How many items it has."))
    outputs: Mapping[str, str] = field(factory=dict, metadata=about("The type of each of its outputs."))


@frozen(kw_only=True)
class RunningAttempt:
    """An attempt that runs now."""

    index: int = field(metadata=about("Its item."))
    attempt: int = field(metadata=about("Its number, from 0."))
    start_time: str = field(metadata=about("When it began.", format="date-time"))


_BY_TYPE = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}


@frozen(kw_only=True)
class MapDocumentStatus:
    """How far the map is. Only the controller writes it."""

    phase: PhaseName = field(default="Pending", metadata=about("Where the map is in its life."))
    progress: str = field(
        default="", metadata=about("The items that have ended, out of all, such as 40/100.")
    )
    total: int = field(default=0, metadata=about("How many items there are."))
    succeeded: int = field(default=0, metadata=about("Items that succeeded."))
    failed: int = field(default=0, metadata=about("Items that failed for good."))
    running: int = field(default=0, metadata=about("Items that run now."))
    pending: int = field(default=0, metadata=about("Items that wait for their turn."))
    reason: str = field(default="", metadata=about("Why the map failed or was aborted."))
    waiting: str = field(default="", metadata=about("Why work is waiting."))
    errors: tuple[str, ...] = field(
        default=(),
        metadata=about("The most common causes of failure, with their items.", maxItems=MAX_ERRORS),
    )
    longest_running: tuple[RunningAttempt, ...] | None = field(
        default=None, metadata=about("The ten attempts that have run the longest, the oldest first.")
    )
    log_command: str | None = field(
        default=None, metadata=about("The command that shows the log of the first failed item.")
    )
    output_prefix: str | None = field(default=None, metadata=about("Where the results are."))
    start_time: str | None = field(
        default=None, metadata=about("When the map was last started, retried or resumed.", format="date-time")
    )
    task: JsonObject | None = field(
        default=None, metadata=about("The fields that a retry may change, as this generation runs them.")
    )
    upstream: UpstreamLink | None = field(default=None, metadata=about("The map that gives the items."))
    observed_retry: int | None = field(default=None, metadata=about("The highest spec.retry acted on."))
    retry_refusal: str | None = field(default=None, metadata=about("Why that retry started nothing."))
    observed_generation: int | None = field(
        default=None, metadata=about("The generation of the spec that this status answers.")
    )
    conditions: tuple[Condition, ...] = field(default=(), metadata=about("For `kubectl wait`.", **_BY_TYPE))
    state: JsonObject | None = field(default=None, metadata=about("The engine's own packed status."))


@frozen(kw_only=True)
class PoolSpec:
    """A capacity that the maps of one namespace share."""

    capacity: int = field(
        metadata=about(
            "How many pods may be live at once. It can change while in use.", minimum=0, maximum=MAX_ITEMS
        )
    )


@frozen(kw_only=True)
class Holder:
    """A map that holds slots or waits for some."""

    name: str = field(metadata=about("The ArrayNode."))
    slots: int = field(default=0, metadata=about("How many it holds."))
    wants: int = field(default=0, metadata=about("How many it could use."))


@frozen(kw_only=True)
class PoolStatus:
    """Who holds what. Only the controller writes it."""

    used: int = field(default=0, metadata=about("How many slots are held."))
    holders: tuple[Holder, ...] = field(
        default=(), metadata=about("The maps that hold slots or wait for some.")
    )
    observed_generation: int | None = field(
        default=None, metadata=about("The generation of the spec that this status answers.")
    )


def parse_spec(mapping: Mapping[str, Any]) -> MapDocumentSpec:
    """Return a checked spec. A ValueError names the wrong field's path, and the nearest right name."""
    given = checked(mapping, schema_of(MapDocumentSpec), "spec")
    if "agent" not in given and "command" not in given:
        raise ValueError("spec.command is missing")
    if "agent" in given and (name := next(filter(given.get, _POD_FIELDS), None)):
        raise ValueError(f"spec.{name} is for pods, and a map with spec.agent has none")
    if product := given["items"].get("product"):
        # The API server does not keep the order of an object's keys.
        given["items"]["product"] = dict(sorted(product.items()))
    return from_json(MapDocumentSpec, given)


def spec_in_force(resource: Mapping[str, Any]) -> MapDocumentSpec:
    """Return a resource's spec, with the task and the prefix that its status has fixed."""
    spec, status = resource.get("spec", {}), resource.get("status") or {}
    if "task" in status:
        spec = spec | {name: status["task"].get(name) for name in TASK_FIELDS}
    return parse_spec(spec | {"outputPrefix": status.get("outputPrefix") or spec.get("outputPrefix")})


def retried(status: Status, spec: Mapping[str, Any]) -> Status:
    """Return the generation that raising this spec's `retry` asks for, or raise ValueError."""
    only = indexes_in("spec.retryOnly", spec.get("retryOnly"), status.size)
    return next_generation(status, only, force=spec.get("retryForce", False))


def condition_in(status: Mapping[str, Any], kind: str) -> Mapping[str, Any]:
    """Return that condition of a resource's status, or an empty mapping."""
    return next((each for each in status.get("conditions", ()) if each["type"] == kind), {})


def holds(status: Mapping[str, Any], kind: str) -> bool:
    return condition_in(status, kind).get("status") == "True"


def check_controller(resource: Mapping[str, Any]) -> None:
    """Raise ValueError if the controller is too old for a state that `read_state` has accepted."""
    stall = condition_in(resource.get("status") or {}, "Stalled")
    if stall.get("reason") == "UnreadableState" and stall.get("message", "").endswith("upgrade arraynode"):
        raise ValueError(
            f"the controller is too old for arraynode/{resource['metadata']['name']}: "
            "install this release's, with `arraynode manifests`"
        )


def read_state(resource: Mapping[str, Any]) -> Status | None:
    """Return a resource's state, or None before it begins. Raises ValueError if unreadable or foreign."""
    shown = resource.get("status") or {}
    if "state" not in shown:
        if shown.get("phase", "Pending") == "Pending":
            return None
        raise ValueError("damaged status: its state is missing")
    if (status := Status.from_dict(shown["state"])).uid != resource["metadata"]["uid"]:
        raise ValueError("the state is of another resource: it was copied, or restored from a backup")
    return status
