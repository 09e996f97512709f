"""Reads what a report shows. Storage that is out of reach or damaged costs detail, and the page says so."""

import json
import random
import re
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

from attrs import Factory, define, frozen

from arraynode.core.phases import SubtaskPhase
from arraynode.core.status import Status
from arraynode.core.stopwatch import RunningItem
from arraynode.hosting.places.place import Place
from arraynode.report.advice import advise
from arraynode.report.counts import describe_origins
from arraynode.report.html.census import Census, take_census
from arraynode.report.html.timing import Timing
from arraynode.report.html.usage import HUNGRIEST_SHOWN
from arraynode.report.streams import describe
from arraynode.report.summary import describe_launches, last_words
from arraynode.report.usage import UsageSample, sample_usage
from arraynode.storage.inputs.staging import given_table
from arraynode.storage.records.archive import Archive
from arraynode.storage.results.calls import CallJournal
from copilot.formats.records import Commit, Record
from copilot.storage import without_secrets

# How many items' records are read where each is a file, and where each is a request.
LOCAL_SAMPLE, REMOTE_SAMPLE = 50_000, 2_000
_EXAMPLES = 3
_CAUSES_WITH_SEVERAL_EXAMPLES = 10
_TAIL_LINES = 12
_TEXT_LENGTH = 300

_Found = tuple[int, int, Record | None]


@frozen
class Example:
    item: int
    lines: list[str]


@define
class PageFacts:
    name: str
    command: str
    executor: str
    parallelism: int
    status: Status
    has_runner: bool
    census: Census
    timing: Timing = Factory(Timing)
    usage: UsageSample = Factory(lambda: UsageSample(0, {}))
    advice: list[str] = Factory(list)
    started: int = 0
    sampled: int = 0
    """Of the items that started, how many had their records read."""
    untimed: int = 0
    """How many attempts of the sampled items ended and left no times."""
    inputs: dict[int, str] = Factory(dict)
    running: list[RunningItem] = Factory(list)
    examples: dict[str, list[Example]] = Factory(dict)
    trouble: str = ""
    clock_note: str = ""
    origins: list[str] = Factory(list)
    """Lines on the cache's hits, and on what each generation ran and made."""


def gather_facts(place: Place) -> PageFacts:
    has_runner = place.has_runner()
    status, spec = place.status, place.spec
    census = take_census(status, tasks_live=has_runner or place.settings.traits.outlives_host)
    function = place.settings.function or (spec.task.function if spec.task else None)
    command = _cut(function.name if function else shlex.join(spec.task.command if spec.task else ()))
    facts = PageFacts(
        spec.name, command, place.settings.traits.name, spec.items_at_once, status, has_runner, census
    )
    facts.running = place.longest_running(time.time())
    facts.clock_note = place.settings.clock_note
    facts.origins = [*describe_origins(status), *describe_launches(place)]
    facts.started = facts.sampled = status.size - status.counts()[SubtaskPhase.PENDING]
    if not (function or spec.task):
        with _noting(facts, OSError), _noting(facts, ValueError):
            place.check_data()
        return facts
    with place.open_archive() as archive, _noting(facts, OSError):
        with _noting(facts, ValueError):
            _read_times(facts, archive, is_journaled=place.settings.has_journal and not place.task.outputs)
        facts.usage = sample_usage(place, status, effort=10)
        facts.advice = advise(spec, status, list(facts.usage.by_item.values()))
        with _noting(facts, ValueError):
            _read_examples(facts, archive)
        with _noting(facts, ValueError):
            _read_inputs(facts, place, archive)
    return facts


@contextmanager
def _noting(facts: PageFacts, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        facts.trouble = _cut(describe(error))


def _read_times(facts: PageFacts, archive: Archive, *, is_journaled: bool) -> None:
    ended = facts.census.ended_attempts
    found: Iterator[_Found]
    if is_journaled and archive.is_local:
        found = archive.journaled_records()
    else:
        attempts = _sample(facts, LOCAL_SAMPLE if archive.is_local else REMOTE_SAMPLE)
        reads = (partial(_look_up, archive, *attempt) for attempt in attempts)
        found = archive.in_order(reads)
        ended = len(attempts)
    for item, attempt, record in found:
        if record and record.span:
            facts.timing.add(item, attempt, record.span, succeeded=isinstance(record, Commit))
    facts.untimed = max(ended - facts.timing.count, 0)


def _sample(facts: PageFacts, limit: int) -> list[tuple[int, int]]:
    """Return the ended attempts of up to `limit` random items. A stride could fall in step with a sweep."""
    status = facts.status
    facts.sampled = min(limit, facts.started)
    ranks = set(random.Random(status.uid).sample(range(facts.started), facts.sampled))
    items = [item for rank, item in enumerate(status.columns.phase.nonzero()) if rank in ranks]
    return [
        (subtask.index, attempt)
        for subtask in status.subtasks_at(items)
        for attempt in range(
            subtask.attempt + (subtask.phase.final or subtask.phase is SubtaskPhase.RETRYING)
        )
    ]


def _look_up(archive: Archive, item: int, attempt: int) -> _Found:
    try:
        return item, attempt, archive.record(item, attempt)
    except ValueError:
        return item, attempt, None


def _read_examples(facts: PageFacts, archive: Archive) -> None:
    for rank, cause in enumerate(facts.census.causes):
        items = islice(chain(*cause.ranges), _EXAMPLES if rank < _CAUSES_WITH_SEVERAL_EXAMPLES else 1)
        facts.examples[cause.text] = [
            Example(item, last_words(archive, facts.status.subtask(item), _TAIL_LINES)) for item in items
        ]


def _read_inputs(facts: PageFacts, place: Place, archive: Archive) -> None:
    table = archive if isinstance(archive, CallJournal) else given_table(place.prefix, place.task)
    items = {timed.item for timed in facts.timing.slowest()} | set(facts.usage.hungriest(HUNGRIEST_SHOWN))
    items.update(each.index for each in facts.running)
    items.update(example.item for example in chain(*facts.examples.values()))
    for item in sorted(items):
        stored = next(table.rows_between(item, item + 1)) or {}  # An item whose upstream failed has no row.
        row = {name: value for name, value in stored.items() if name not in place.task.constants}
        facts.inputs[item] = _cut(", ".join(f"{name} = {_plain(value)}" for name, value in row.items()))


def _plain(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return re.sub(r'https?://[^\s"]+', lambda url: without_secrets(url[0]), text)


def _cut(text: str) -> str:
    return text if len(text) <= _TEXT_LENGTH else text[:_TEXT_LENGTH] + "…"
