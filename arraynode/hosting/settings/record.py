"""What is stored beside a map's spec: which executor runs the map, how, and what a run adds to it."""

import os
import shlex
from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Self

from attrs import evolve, field, fields_dict, frozen

from arraynode.core.pod import PodOptions
from arraynode.core.spec import MAX_ITEMS, ArraySpec
from arraynode.document.changes import FOR_PODS, changed, overridden
from arraynode.document.command import refuse_line_of_shell
from arraynode.executors import Executor, Traits
from arraynode.executors.traits import surroundings_of
from arraynode.hosting.settings.detached import DetachedRunner, RunnerProcess
from arraynode.items.sources import Items
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.results.publish_names import Publication
from arraynode.storage.surroundings import Surroundings
from copilot.command.placeholders import Command

OTHER_COMMAND, OTHER_IMAGE, OTHER_ENV = "another command", "another image", "another --env"
OTHER_ITEMS = "other items"


@frozen(kw_only=True)
class Function:
    """A Python function in place of a task. Its caller holds the code and the items."""

    name: str
    journal: str = ""
    """The name of the map's file of calls, under the output prefix."""
    jobs_root: str | None = None
    """Where an executor's jobs left their answers. Only a folder of an earlier release has this."""


@frozen
class Launch:
    """How an item's task is started: the part of a map's identity that a retry may change."""

    command: tuple[str, ...]
    images: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)


@frozen(kw_only=True)
class RunSettings:
    """The settings of a map's executor. The base class stands for an executor that a program made itself."""

    traits: ClassVar = Traits(outlives_host=False)
    """What is known of the executor without opening it, which may need a cluster or a missing file."""
    keywords: ClassVar[Collection[str]] = (
        *FOR_PODS,
        *("interruptible", "start_timeout_seconds", "unschedulable_timeout_seconds"),
    )
    """The options that only some executors take."""
    has_journal: ClassVar = False
    """Whether the records of a task with no outputs are in the journal of a local prefix."""
    jobs_left: ClassVar = ""
    """A message that says where `{count}` jobs of `{spec}` are once their runner has gone."""
    clock_note: ClassVar = ""
    """A message that says how far the times in the executor's records can be trusted."""

    cwd: str = ""
    """The folder that tasks run in."""
    items_digest: str = ""
    """A digest of the items. If the map's rows come late, the digest covers only their source."""
    publication: Publication | None = None
    function: Function | None = None
    replaced: Mapping[int, Launch] = field(factory=dict)
    """Each launch that a retry replaced, under the last generation that had it."""

    @classmethod
    def of(cls, spec: ArraySpec, **options: Any) -> tuple[ArraySpec, Self]:
        """Describe a new map. Each option sets the field of that name in the settings, or in the spec."""
        spec = cls._adapted(spec, options)
        own = {name: options.pop(name) for name in fields_dict(cls) if name in options}
        return overridden(spec, **options), cls(cwd=os.getcwd(), **own)

    @classmethod
    def _adapted(cls, spec: ArraySpec, options: dict[str, Any]) -> ArraySpec:
        """Return what this executor uses of the spec, and bring the options into their stored form."""
        return spec if options.keys().isdisjoint(FOR_PODS) else evolve(spec, pod=spec.pod or PodOptions())

    def open(self, spec: ArraySpec, work_dir: str = "") -> AbstractContextManager[Executor]:
        raise ValueError("only the program that made this map's executor can run the map")

    def detached_runner(self, spec: ArraySpec) -> DetachedRunner:
        return RunnerProcess()

    def check(self, spec: ArraySpec) -> None:
        """Refuse, before a run starts, whatever would fail every item."""
        refuse_line_of_shell(task_and_prefix(spec)[0].command)
        self.check_slot(spec)

    def check_slot(self, spec: ArraySpec) -> None:
        if not (self.traits.has_slots or (spec.batch == "auto" and not spec.agent)):
            spec.refuse_slot()

    def check_cwd(self) -> None:
        if not os.path.isdir(self.cwd):
            raise ValueError(
                f"the tasks ran in {self.cwd}, which is gone: repeat the `run` from its new place"
            )

    def settled(self, spec: ArraySpec, earlier: "Description | None") -> tuple[ArraySpec, Self]:
        """Fill in what the user left to the surroundings. The folder's `earlier` choices come first."""
        return spec, self

    def preview(self, spec: ArraySpec, items: Items) -> Iterator[str]:
        """Say what a run would start. Nothing is written, and no cluster is asked."""
        return self.commands(spec, items, range(MAX_ITEMS))

    def commands(self, spec: ArraySpec, items: Items, indexes: Container[int]) -> Iterator[str]:
        task = task_and_prefix(spec)[0]
        if not task.command:
            raise ValueError("--dry-run prints commands, and this map has none")
        command = Command(task.command, task.signature)
        for index, row in enumerate(items.rows()):
            if index not in indexes:
                continue
            try:
                slot = index // spec.batch_size % spec.parallelism
                words = command.render(
                    {**task.constants, **row}, index=index, outputs_dir=os.curdir, slot=slot
                )
            except ValueError as error:
                raise ValueError(f"item {index}: {error}") from None
            yield shlex.join(words) + "\n"

    def live_log_note(self, spec: ArraySpec, index: int) -> str:
        """Return why a running item's log is not in storage yet, or "" if the log is there."""
        return ""

    def whereabouts(self, spec: ArraySpec) -> list[str]:
        """Return phrases for everything that decides whether another run would find this map's jobs."""
        return [f"the {self.traits.name} executor"]

    def surroundings(self) -> Surroundings:
        """Return where tasks run, as the executor from `open` would describe it."""
        return evolve(surroundings_of(self.traits), cwd=self.cwd, serves_requests=True, owns_variables=True)

    def launch(self, spec: ArraySpec) -> Launch:
        env = options.env if (options := spec.pod or spec.agent) else None
        return Launch(spec.task.command if spec.task else (), _images(spec.pod), env or {})

    def launch_of(self, spec: ArraySpec, generation: int) -> Launch:
        return next((each for last, each in self.replaced.items() if generation <= last), self.launch(spec))

    def changed(self, spec: ArraySpec, generation: int, **changes: Any) -> tuple[ArraySpec, Self]:
        """Apply a retry's keywords to the spec and the settings. `generation` is the map's latest."""
        new_spec, new = self._changed(spec, changes)
        if new.launch(new_spec) != (before := self.launch(spec)):
            new = evolve(new, replaced={**self.replaced, generation: before})
        return new_spec, new

    def _changed(self, spec: ArraySpec, changes: dict[str, Any]) -> tuple[ArraySpec, Self]:
        return changed(spec, **changes), self

    def with_retries_of(self, spec: ArraySpec, kept: "Description") -> "Description":
        """Describe a repeated `run`. If a retry has replaced the launch that it asks for, the retry wins."""
        (kept_spec, kept_settings), task = kept, task_and_prefix(spec)[0]
        settings = evolve(self, replaced=kept_settings.replaced)
        is_alike = (
            type(self) is type(kept_settings) and task.signature == task_and_prefix(kept_spec)[0].signature
        )
        if not (is_alike and self.launch(spec) in settings.replaced.values()):
            return spec, settings
        launch = kept_settings.launch(kept_spec)
        pod = kept_spec.pod and {"image": kept_spec.pod.image, "template": kept_spec.pod.template}
        # A retry only adds or replaces variables, so laying the latest over the first gives the latest.
        changes = {"command": launch.command, **(pod or {}), **({"env": launch.env} if launch.env else {})}
        return settings._changed(spec, changes)

    def difference(self, spec: ArraySpec, other: "Description") -> str | None:
        """Name what makes `other` a different map, if anything does. Policy does not."""
        for (words, ours), (_, theirs) in zip(
            self._identity(spec), other[1]._identity(other[0]), strict=True
        ):
            if ours != theirs:
                return words
        return None

    def _identity(self, spec: ArraySpec) -> Iterator[tuple[str, object]]:
        launch, (executor, *places) = self.launch(spec), self.whereabouts(spec)
        yield OTHER_COMMAND, launch.command
        yield "other inputs, constants or outputs", spec.task
        yield executor, executor
        asked_of_agent = spec.agent and evolve(spec.agent, route_timeout_seconds=None)
        yield "another task type or custom, or another --env", asked_of_agent
        yield OTHER_IMAGE, launch.images
        yield OTHER_ENV, launch.env
        yield from zip(places, places, strict=True)
        yield "another batch, as set by --batch or --slots", spec.batch
        yield "another output prefix", spec.output_prefix
        yield OTHER_ITEMS, self.items_digest


Description = tuple[ArraySpec, RunSettings]


def _images(pod: PodOptions | None) -> tuple[str, ...]:
    spec = ((pod and pod.template) or {}).get("spec") or {}
    containers = [*(spec.get("initContainers") or ()), *(spec.get("containers") or ())]
    images = {pod.image if pod else None, *(container.get("image") for container in containers)}
    return tuple(sorted(filter(None, images)))
