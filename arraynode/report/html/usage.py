"""The page's sections on what the items used."""

from collections.abc import Callable, Iterator, Mapping
from xml.etree.ElementTree import Element

from arraynode.report.advice import cpus_busy
from arraynode.report.counts import duration, size
from arraynode.report.html.markup import counted, tag
from arraynode.report.usage import UsageSample, quantile
from arraynode.storage.results.reading import Usage

HUNGRIEST_SHOWN = 10
_SHARES = {"Least": 0, "Median": 0.5, "90%": 0.9, "Most": 1}
_FIGURES: dict[str, tuple[Callable[[Usage], float | None], Callable[[float], str]]] = {
    "Memory": (lambda usage: usage.peak_memory_bytes, size),
    "Time": (lambda usage: usage.seconds, duration),
    "CPU time": (lambda usage: usage.cpu_seconds, duration),
    "CPUs busy": (cpus_busy, "{:.2f}".format),
}


def usage_sections(sample: UsageSample, advice: list[str], inputs: Mapping[int, str]) -> Iterator[Element]:
    """Yield the sections on usage, or nothing if only times are known, which the page has already."""
    spreads = {name: sample.spread(figure) for name, (figure, _) in _FIGURES.items()}
    if not (spreads["Memory"] or spreads["CPU time"] or advice):
        return
    rows = [
        _row("td", name, *(_FIGURES[name][1](quantile(values, share)) for share in _SHARES.values()))
        for name, values in spreads.items()
        if values
    ]
    scope = f"a random sample of {len(sample.by_item):,} of " if sample.is_partial else ""
    note = f"From the last attempts of {scope}the {counted(sample.ended, 'item')} that ran. "
    unknown = len(sample.by_item) - len(spreads["Memory"])
    note += "Memory is an attempt's peak" + (f", and is unknown for {unknown:,}." if unknown else ".")
    yield tag(
        "section",
        tag("h2", "Usage"),
        *(tag("p", f"Ask for {each}.", class_="notice") for each in advice),
        tag("table", tag("thead", _row("th", "", *_SHARES)), tag("tbody", *rows)) if rows else None,
        tag("p", note, class_="quiet"),
        id="usage",
    )
    if rows := [_item(item, sample.by_item[item], inputs) for item in sample.hungriest(HUNGRIEST_SHOWN)]:
        heads = _row("th", "Item", "Memory", "Took", "CPU time", "Inputs")
        title = "Hungriest items" + " in the sample" * sample.is_partial
        yield tag(
            "section",
            tag("h2", title),
            tag("table", tag("thead", heads), tag("tbody", *rows)),
            id="hungriest",
        )


def _item(item: int, usage: Usage, inputs: Mapping[int, str]) -> Element:
    times = ("" if each is None else duration(each) for each in (usage.seconds, usage.cpu_seconds))
    return _row("td", str(item), size(usage.peak_memory_bytes or 0), *times, tag("code", inputs.get(item)))


def _row(kind: str, *cells: str | Element) -> Element:
    return tag("tr", *(tag(kind, cell) for cell in cells))
