"""The timeline and the spread of durations, as SVG."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from arraynode.report.counts import duration
from arraynode.report.html.markup import tag
from arraynode.report.html.timing import STEPS_PER_DECADE, Timing, seconds_at

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 480, 46, 20, 10, 22
_PLOT_WIDTH = _WIDTH - _LEFT - _RIGHT
_SPREAD_BARS = 40
_MAX_TICKS = 6
_ROUND_SECONDS = (
    *(factor * 10.0**power for power in range(-4, 1) for factor in (1, 2, 5)),
    *(factor * unit for unit in (1, 60) for factor in (10, 20, 30, 60, 120, 300)),
    *(hours * 3600 for hours in (12, 24, 48, 240, 2400)),
)

_Ticks = Sequence[tuple[float, str]]
"""Labels, each at a share of the axis."""


class _ChartBar(NamedTuple):
    label: str
    heights: dict[str, float]
    """The heights by style, from the bottom up."""


def timeline(timing: Timing, weight: float) -> list[Element]:
    """Return the timeline's charts. Each timed attempt stands for `weight` attempts."""
    slices, width = timing.slices(), timing.slice_seconds
    whole = len(slices) * width
    step = min((each for each in _ROUND_SECONDS if whole / each < _MAX_TICKS), default=whole)
    ticks = [(n * step / whole, duration(n * step)) for n in range(math.floor(whole / step) + 1)]
    ended, running = [], []
    for number, each in enumerate(slices):
        label = f"at {duration(number * width)}"
        ended.append(_ChartBar(label, {"failed": each.failed * weight, "succeeded": each.succeeded * weight}))
        running.append(_ChartBar(label, {"running": each.running * weight}))
    return [
        _chart(f"Attempts that ended, in steps of {duration(width)}", ended, ticks, 120),
        _chart("Attempts running at once", running, ticks, 84),
    ]


def spread(timing: Timing, weight: float) -> Element:
    steps = [step for step, _ in timing.steps]
    margin = max(STEPS_PER_DECADE - (max(steps) - min(steps)), 0) // 2
    low, high = min(steps) - margin, max(steps) + 1 + margin
    stride = math.ceil((high - low) / _SPREAD_BARS)
    bars = [
        _ChartBar(
            f"{duration(seconds_at(start))} to {duration(seconds_at(start + stride))}",
            {
                style: weight * sum(timing.steps[step, succeeded] for step in range(start, start + stride))
                for style, succeeded in (("failed", False), ("succeeded", True))
            },
        )
        for start in range(low, high, stride)
    ]
    ticks: list[tuple[float, str]] = []
    for seconds in sorted(_ROUND_SECONDS):
        share = (math.log10(seconds) * STEPS_PER_DECADE - low) / (len(bars) * stride)
        if 0 <= share <= 1 and (not ticks or share - ticks[-1][0] >= 1 / (_MAX_TICKS + 1)):
            ticks.append((share, duration(seconds)))
    return _chart("Attempts by duration, on a logarithmic scale", bars, ticks, 230)


def _chart(caption: str, bars: Sequence[_ChartBar], ticks: _Ticks, height: int) -> Element:
    top = _round_up(max(sum(bar.heights.values()) for bar in bars))
    floor, width = height - _BOTTOM, _PLOT_WIDTH / len(bars)
    svg = tag("svg", viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=caption)
    for y, value in ((floor, 0), (_TOP, top)):
        svg.append(tag("line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y, y2=y))
        svg.append(tag("text", f"{value:,}", x=_LEFT - 6, y=y + 4, text_anchor="end"))
    for share, label in ticks:
        svg.append(tag("text", label, x=_LEFT + share * _PLOT_WIDTH, y=height - 6, text_anchor="middle"))
    for number, bar in enumerate(bars):
        svg.extend(_stack(bar, _LEFT + number * width, width, floor, (floor - _TOP) / top))
    return tag("figure", tag("figcaption", caption), svg)


def _stack(bar: _ChartBar, x: float, width: float, y: float, scale: float) -> Iterator[Element]:
    for style, value in bar.heights.items():
        if shown := round(value, 1):
            # One failure among a million must still show.
            height = max(value * scale, 1.5)
            y -= height
            title = tag("title", f"{bar.label}: {shown:,.1f}".removesuffix(".0") + f" {style}")
            yield tag("rect", title, x=x, y=y, width=width * 0.85, height=height, class_=style)


def _round_up(value: float) -> int:
    value = max(round(value, 3), 1)
    unit = 10 ** math.floor(math.log10(value))
    return int(math.ceil(value / unit) * unit)
