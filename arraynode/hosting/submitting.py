"""One call of `Host.submit`: a new map, the adoption of one from the store or the prefix, or a refresh."""

import inspect
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from attrs import evolve, fields_dict

from arraynode.core.generations import next_generation
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.spec import ArraySpec, Policy, Rows
from arraynode.core.status import Status
from arraynode.core.upstream import Outputs
from arraynode.document.changes import overridden
from arraynode.hosting.chains.reducing import check_reduced, reduced, upstream_of
from arraynode.hosting.chains.replaced import has_replaced_upstream
from arraynode.hosting.chains.sources import references
from arraynode.hosting.loop.leased import LeasedLoop
from arraynode.hosting.places.place import Place
from arraynode.hosting.refresh import ENDED_FOR_REFRESH, Refresh
from arraynode.hosting.run import Run
from arraynode.hosting.stores import submitted
from arraynode.hosting.stores.store import Conflict, SavedMap, read_patiently, update
from arraynode.hosting.stores.submitted import ELSEWHERE, EXECUTOR, FIXED
from arraynode.storage.arrivals.stream import check_replay
from arraynode.storage.inputs.sizes import sizes_in
from arraynode.storage.inputs.staging import given_table, task_and_prefix
from arraynode.storage.prefix.owner import OWNER, REFUSED
from arraynode.storage.prefix.statuses import PrefixStatus, latest_status
from copilot import storage
from copilot.formats import layout
from copilot.sources.ignored import is_ignored_variable
from copilot.sources.stamps import UNKNOWN

log = logging.getLogger(__name__)


class Submit:
    """One submit. The constructor checks the spec, `begin` needs only the store, and `finish` may be slow."""

    def __init__(self, loop: LeasedLoop, spec: ArraySpec, executor: str | None, *, refresh: bool) -> None:
        self._loop, self._store, self.uid, self._is_refresh = loop, loop.store, spec.uid, refresh
        self._rows = None if isinstance(spec.items, Mapping) else spec.items
        before = read_patiently(self._store, spec.uid)
        name = executor or (before and before.submitted.get(EXECUTOR)) or loop.executors.default.name
        loop.executors.named(name).traits.check(spec)
        if spec.task:
            check_reduced(spec.task)
            sizes_in(spec)
        # The spec is copied, as the caller may go on to change its lists.
        stored = spec.to_dict()
        places = {each: _absolute(getattr(spec, each)) for each in ("output_prefix", "cache")}
        self.spec = ArraySpec.from_dict(stored | places)
        self._elsewhere = {key: each for key, each in references(spec).items() if self._is_elsewhere(each)}
        prefixes = {key: upstream_of(each).spec.output_prefix for key, each in self._elsewhere.items()}
        self._summary = (
            submitted.summary_of(stored) | {ELSEWHERE: prefixes} | ({EXECUTOR: name} if name else {})
        )
        self.as_new = SavedMap(spec=self.spec, status=Status.initial(self.spec), submitted=self._summary)
        self.is_new = before is None
        if before:
            self._differing(before)

    def begin(self) -> None:
        """Store a new map, so that it outlasts this process."""
        self._loop.sources.give_references(self.uid, self._elsewhere)
        if self.is_new and self._rows is not None:
            self._loop.sources.give_stream(self.uid, self._rows)
        if self.is_new:
            update(self._store, self.uid, lambda before: before or self.as_new)

    def take_from_prefix(self) -> None:
        """Adopt a later status from the prefix. Only StorageUnavailable is raised: rounds report the rest."""
        try:
            found = latest_status(self.spec.output_prefix) if self.spec.output_prefix else None
        except storage.StorageUnavailable:
            raise
        except (OSError, ValueError):
            return
        if found and found.spec.uid == self.uid:
            update(self._store, self.uid, lambda before: self._with_found(before or self.as_new, found))

    def finish(self, await_upstreams: Callable[[], None]) -> None:
        before = read_patiently(self._store, self.uid) or self.as_new
        if self._is_refresh and _has_been_removed(before):
            return self._start_again()
        is_request = self._is_refresh or (self.is_new and before.status.done)
        is_ours = self.is_new and before.submitted == self._summary and not before.status.has_begun
        if is_request and self.spec.task and not (is_ours and not before.status.done):
            await_upstreams()
            if self._has_refreshed(before):
                return None
        update(self._store, self.uid, lambda saved: self._adopted(saved or self.as_new))
        if self._is_refresh and _has_ended_with_failures((run := self._run).status):
            run.wait()
            run.retry()
        return None

    def _start_again(self) -> None:
        def anew(saved: SavedMap | None) -> SavedMap:
            if not (saved and saved.status.done):
                return saved or self.as_new
            generation, revision = saved.status.generation + 1, saved.status.revision + 1
            return evolve(
                self.as_new, status=evolve(self.as_new.status, generation=generation, revision=revision)
            )

        if self._rows is not None:
            self._loop.sources.give_stream(self.uid, self._rows)
        update(self._store, self.uid, anew)

    @property
    def _run(self) -> Run:
        return Run(Place(self._store, self.uid), self._loop)

    def _with_found(self, before: SavedMap, found: PrefixStatus) -> SavedMap:
        ours, theirs = before.status, found.status
        is_behind = (ours.generation, ours.done) < (theirs.generation, theirs.done)
        if not (is_behind or self._is_as_new(before) or (ours.claim == REFUSED and not ours.has_begun)):
            return before
        saved = submitted.as_found(self.as_new, found)
        if submitted.other_map(self._summary, saved.submitted, self._allowed(saved)):
            if ours.done and is_behind:
                self._differing(saved)
            return before
        # If the other host shares the store, the store may have caught up meanwhile.
        if ours == theirs:
            return before
        self._loop.note_adoption(found.spec)
        return saved

    def _is_as_new(self, saved: SavedMap) -> bool:
        """Return whether the map is as we submitted it. Another host may have run or steered it since."""
        is_alike = all(getattr(saved.spec, name) == getattr(self.spec, name) for name in fields_dict(Policy))
        return self.is_new and is_alike and not saved.status.revision and saved.abort_reason is None

    def _allowed(self, saved: SavedMap) -> set[str]:
        return (
            submitted.may_differ_in_a_refresh(self._summary, saved.submitted) if self._is_refresh else set()
        )

    def _differing(self, saved: SavedMap) -> list[str]:
        """Return the fields that differ from the last submit. Raises ValueError if that was another map."""
        before = dict(saved.submitted)
        if self.spec.output_prefix == saved.spec.output_prefix:
            before.pop("output_prefix", None)  # The same folder may be relative or absolute.
        if fixed := submitted.other_map(self._summary, before, self._allowed(saved)):
            allowed = submitted.may_differ_in_a_refresh(self._summary, before)
            is_refreshable = not submitted.other_map(self._summary, before, allowed)
            advice = "submit it with refresh=True, or give" if is_refreshable else "give"
            raise ValueError(
                f"the map {self.uid!r:.60} was first submitted with {fixed}: {advice} this one its own uid"
            )
        return submitted.differing(self._summary, before)

    def _adopted(self, saved: SavedMap) -> SavedMap:
        """Return the map with the policy fields that differ from the last submit. A retry's changes stay."""
        policy = {name: getattr(self.spec, name) for name in self._differing(saved)}
        if policy or (EXECUTOR in self._summary and EXECUTOR not in saved.submitted):
            saved = evolve(saved, spec=overridden(saved.spec, **policy), submitted=self._summary)
        return saved if self._rows is None else self._with_stream(self._rows, saved)

    def _has_refreshed(self, before: SavedMap) -> bool:
        """If anything is new or stale, start a generation that runs it, and return True."""
        loop, rows, differing = self._loop, self._rows, self._differing(before)
        wanted, (bound, surroundings) = self._wanted(before, differing), loop.reach(before)
        is_elsewise = _setting(before.spec) != _setting(wanted)
        changed = {"setting:the image or the environment": UNKNOWN} if is_elsewise else {}
        refresh = Refresh(wanted, surroundings, wanted.reuse == "always", changed)
        is_used = rows is not None and (
            _is_spent(rows) or (not self.is_new and loop.sources.is_reading(self.uid, rows))
        )
        is_outdated = not FIXED.keys().isdisjoint(differing) or (
            self._is_refresh and rows is not None and not is_used
        )
        if not (is_outdated or has_replaced_upstream(bound, before.status, surroundings.cwd)):
            is_outdated, tally = refresh.survey(before)
            if not is_outdated:
                if tally.has_news:
                    log.warning("%s: %s", wanted.name, tally.line())
                return False
        self._run.abort(ENDED_FOR_REFRESH)
        ended = self._run.wait()
        if rows is not None:
            loop.sources.give_stream(self.uid, _stored_rows(before.spec, ended) if is_used else rows)
        update(self._store, self.uid, lambda saved: self._renewed(refresh, saved or before))
        return True

    def _renewed(self, refresh: Refresh, saved: SavedMap) -> SavedMap:
        if saved.status.done:
            return evolve(refresh.applied_to(saved), submitted=self._summary)
        if submitted.other_map(self._summary, saved.submitted):
            raise ValueError(f"another host has just brought the map {self.uid} up to date with other items")
        return saved

    def _wanted(self, saved: SavedMap, differing: list[str]) -> ArraySpec:
        """Return the spec of the next generation."""
        task, kept = task_and_prefix(self.spec)[0], task_and_prefix(saved.spec)[0]
        names = {*differing, "items", "size", "open", "depends_on", "reuse", "abort_items"} - {ELSEWHERE}
        fields = {name: getattr(self.spec, name) for name in names}
        fields.setdefault("task", evolve(kept, constants={**kept.constants, **reduced(task)}))
        return overridden(saved.spec, **fields)

    def _is_elsewhere(self, outputs: Outputs) -> bool:
        """Whether the upstream is another host's, so that nothing in the store leads to it."""
        if outputs.folder:
            return False
        ours = read_patiently(self._loop.shown, outputs.uid)
        if ours is None or outputs.read is None:
            return ours is None
        theirs = upstream_of(outputs)
        return (ours.spec.output_prefix, ours.submitted) != (theirs.spec.output_prefix, theirs.submitted)

    def _with_stream(self, rows: Rows, saved: SavedMap) -> SavedMap:
        status = saved.status
        if not status.open:
            if not (_is_spent(rows) or (self._loop.sources.is_reading(self.uid, rows) and not self.is_new)):
                check_replay(saved.spec, status, rows, self._loop.executors.of(saved).traits.cwd)
            return saved
        self._loop.sources.give_stream(self.uid, rows)
        if not _has_lost_its_source(saved):
            # The revision is raised so that a round that has seen the old source loses its save.
            return (
                saved if self.is_new else evolve(saved, status=evolve(status, revision=status.revision + 1))
            )
        if not status.done:
            self._run.wait()
            raise Conflict(f"the map {self.uid} has changed since it was read")
        return evolve(saved, status=next_generation(status), abort_reason=None)


def _setting(spec: ArraySpec) -> object:
    """Return the parts of the tasks' environment that a submit can change and that may affect results."""
    options: Any = spec.pod or spec.agent
    env = {
        name: value
        for name, value in ((options and options.env) or {}).items()
        if not is_ignored_variable(name)
    }
    if spec.pod:
        return spec.pod.image, env, (spec.pod.template or {}).get("spec")
    return spec.agent and evolve(spec.agent, env=env, route_timeout_seconds=None)


def _has_been_removed(saved: SavedMap) -> bool:
    """Whether the map has ended, and its data is gone. A host with another store may have deleted it."""
    status, prefix = saved.status, str(saved.spec.output_prefix)
    if not (saved.spec.task and status.done and status.claim and status.has_begun):
        return False
    return not any(map(storage.exists, (storage.join(prefix, OWNER), layout.table_urls(prefix)[0])))


def _has_ended_with_failures(status: Status) -> bool:
    has_all = status.phase is MapPhase.SUCCEEDED and status.counts()[SubtaskPhase.SUCCEEDED] == status.size
    return status.phase.final and not has_all


def _is_spent(rows: Rows) -> bool:
    """Return whether `rows` is an exhausted generator, as when a spec is submitted twice."""
    return inspect.isgenerator(rows) and inspect.getgeneratorstate(rows) == inspect.GEN_CLOSED


def _stored_rows(spec: ArraySpec, status: Status) -> Rows:
    """Return the map's stored rows. Raises ValueError unless they are the whole source."""
    if status.open:
        raise ValueError(f"the map {spec.uid} has read a part of this source: give a new one to refresh it")
    task, prefix = task_and_prefix(spec)
    mapped = task.inputs.keys() - task.constants.keys()
    return iter([{name: row[name] for name in mapped} for row in given_table(prefix, task).rows()])


def _absolute(place: str | None) -> str | None:
    """Make a local path absolute, so that the map stays in one folder whatever the working folder is."""
    if place and storage.is_local(place) and not os.path.isabs(path := storage.local_path(place)):
        return os.path.abspath(path)
    return place


def _has_lost_its_source(saved: SavedMap) -> bool:
    """Whether an open map has failed, and not because one of its items did."""
    spec, status = saved.spec, saved.status
    is_tolerant = spec.keep_going or status.partial or spec.has_threshold
    return status.phase is MapPhase.FAILED and (is_tolerant or not status.counts()[SubtaskPhase.FAILED])
