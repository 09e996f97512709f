"""Lays the facts out as a page."""

import base64
import hashlib
import json
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from arraynode.report.counts import duration
from arraynode.report.html import charts
from arraynode.report.html.census import STATES, Cause
from arraynode.report.html.facts import PageFacts
from arraynode.report.html.markup import Child, counted, tag
from arraynode.report.html.usage import usage_sections

_LABELS = {state: state for state in STATES} | {"recovered": "succeeded on a retry"}
_MARKS = {"recovered": "•", "failed": "✕", "aborted": "/", "running": "▸", "retrying": "↻"}


def render(facts: PageFacts) -> str:
    style, script = (
        resources.files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "map.js")
    )
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag(
            "meta",
            http_equiv="Content-Security-Policy",
            content=policy + "base-uri 'none'; form-action 'none'",
        ),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{facts.name}: {_phase(facts)}"),
        tag("style", style),
    )
    usage = usage_sections(facts.usage, facts.advice, facts.inputs)
    main = tag("main", _header(facts), _map(facts), _running(facts), *_times(facts), *usage, _failures(facts))
    footer = tag("footer", f"Made by arraynode on {_moment(time.time())}.")
    page = tag("html", head, tag("body", main, footer, tag("script", script, type="module")), lang="en")
    return f"<!DOCTYPE html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _phase(facts: PageFacts) -> str:
    return facts.status.phase.label if facts.status.done or facts.has_runner else "stopped"


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d at %H:%M:%S} UTC"


def _header(facts: PageFacts) -> Element:
    status = facts.status
    setting = f"{facts.executor} executor, up to {facts.parallelism:,} at once"
    notices = (
        status.reason,
        facts.has_runner and status.waiting and f"Waiting: {status.waiting}",
        not status.done and "The map had not finished when this page was made.",
        facts.trouble and f"Some times, inputs or logs are missing: {facts.trouble}",
    )
    return tag(
        "header",
        tag("h1", facts.name, " ", tag("span", _phase(facts), class_=f"badge {_phase(facts)}")),
        tag("p", tag("code", facts.command), class_="quiet") if facts.command else None,
        tag("p", setting, f", generation {status.generation}" if status.generation else None, class_="quiet"),
        *(tag("p", line, class_="quiet") for line in facts.origins),
        *(tag("p", notice, class_="notice") for notice in notices if notice),
        tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in _figures(facts))),
    )


def _figures(facts: PageFacts) -> Iterator[tuple[str, str]]:
    counts, timing = facts.census.counts, facts.timing
    yield "items", f"{facts.status.size:,}{' so far' if facts.status.open else ''}"
    yield "succeeded", f"{counts['succeeded'] + counts['recovered']:,}"
    yield "failed", f"{counts['failed']:,}"
    if timing.count:
        about = "≈ " if facts.sampled < facts.started else ""
        yield "first start to last end", about + duration(timing.last - timing.first)
        yield "median attempt", about + duration(timing.quantile(0.5))
        yield "99th percentile", about + duration(timing.quantile(0.99))


def _section(name: str, title: str, *children: Child) -> Element:
    return tag("section", tag("h2", title), *children, id=name)


def _map(facts: PageFacts) -> Element:
    if not facts.status.size:
        return _section("items", "Items", tag("p", "The map has no items.", class_="quiet"))
    legend = (
        tag("li", tag("i", _MARKS.get(state), class_=state), f"{count:,} {_LABELS[state]}")
        for state, count in facts.census.counts.items()
        if count
    )
    states = [{"name": state, "label": _LABELS[state], "mark": _MARKS.get(state, "")} for state in STATES]
    canvas = tag(
        "canvas",
        role="img",
        aria_label="Every item by phase, in order",
        data_key=json.dumps({"states": states, "causes": facts.status.causes}),
        data_cells=base64.b64encode(facts.census.cells).decode(),
    )
    controls = tag(
        "p",
        tag("output", tag("noscript", "The map of items needs JavaScript.")),
        tag("button", "Show all", hidden=""),
        tag(
            "input",
            type="number",
            min=0,
            max=facts.status.size - 1,
            placeholder="Find item",
            aria_label="Find item",
        ),
        class_="controls",
    )
    return _section("items", "Items", tag("ul", *legend, class_="legend"), canvas, controls)


def _running(facts: PageFacts) -> Element | None:
    rows = [
        tag(
            "tr",
            *(tag("td", text) for text in (str(index), duration(seconds), str(attempt))),
            tag("td", tag("code", facts.inputs.get(index))),
        )
        for index, attempt, seconds in facts.running
    ]
    heads = tag("tr", *(tag("th", name) for name in ("Item", "So far", "Attempt", "Inputs")))
    table = tag("table", tag("thead", heads), tag("tbody", *rows))
    return _section("longest", "Longest running", table) if rows else None


def _times(facts: PageFacts) -> Iterator[Element]:
    timing = facts.timing
    if not timing.count:
        yield _section(
            "timeline", "Times", tag("p", "No times were found. ", *_caveats(facts), class_="quiet")
        )
        return
    weight = facts.started / facts.sampled if facts.sampled else 1
    yield tag(
        "div",
        _section("timeline", "Timeline", *charts.timeline(timing, weight)),
        _section("durations", "Durations", charts.spread(timing, weight)),
        class_="pair",
    )
    source = f"From {counted(timing.count, 'attempt')}, of which the first began on {_moment(timing.first)}. "
    yield tag("p", source, *_caveats(facts), class_="quiet", id="caveats")
    yield _slowest(facts)


def _caveats(facts: PageFacts) -> Iterator[str]:
    if facts.sampled < facts.started:
        yield (
            f"Times are from a random sample of {facts.sampled:,} of the {facts.started:,} items that "
            "started: the charts are scaled up from it, and a slower item may lie outside it. "
        )
    if facts.untimed:
        yield (
            f"Times are missing for {counted(facts.untimed, 'attempt')}. One that was stopped, timed out, "
            "lost, taken from the cache or run by an older release may leave none. "
        )
    if not facts.status.done:
        yield "Attempts that had not ended are left out. "
    yield facts.clock_note


def _slowest(facts: PageFacts) -> Element:
    rows = (
        tag(
            "tr",
            tag("td", str(timed.item)),
            tag("td", duration(timed.seconds)),
            tag("td", str(timed.attempt)),
            tag("td", "succeeded" if timed.succeeded else "failed"),
            tag("td", tag("code", facts.inputs.get(timed.item))),
        )
        for timed in facts.timing.slowest()
    )
    heads = tag("tr", *(tag("th", name) for name in ("Item", "Took", "Attempt", "Outcome", "Inputs")))
    title = "Slowest items" + (" in the sample" if facts.sampled < facts.started else "")
    return _section("slowest", title, tag("table", tag("thead", heads), tag("tbody", *rows)))


def _failures(facts: PageFacts) -> Element:
    causes = [_cause(facts, cause) for cause in facts.census.causes]
    if causes:
        causes[0].set("open", "")
    return _section("failures", "Failures", *causes or [tag("p", "No item has failed.", class_="quiet")])


def _cause(facts: PageFacts, cause: Cause) -> Element:
    details = tag(
        "details",
        tag(
            "summary",
            tag("strong", cause.text),
            " ",
            tag("span", counted(cause.count, "item"), class_="quiet"),
        ),
        tag("p", cause.items, class_="quiet"),
    )
    for example in facts.examples.get(cause.text, ()):
        details.append(tag("h3", f"Item {example.item} ", tag("code", facts.inputs.get(example.item))))
        tail = "\n".join(example.lines)
        details.append(tag("pre", tail) if tail else tag("p", "It wrote nothing to stderr.", class_="quiet"))
    return details
