"""The one line that says which results a request keeps, and why the other items run."""

from collections.abc import Collection, Iterable

_NAMES_SHOWN = 3


class Tally:
    """Counts kept and stale results. Names are in a user's words, such as `a.txt` or `the variable MODEL`."""

    def __init__(self) -> None:
        self.kept = self.new = self.stale = self.unchecked = 0
        self.kept_though_stale = 0
        self._shared: dict[str, None] = {}
        self._inputs: dict[str, None] = {}

    def note_stale(
        self, shared: Iterable[str] = (), inputs: Iterable[str] = (), *, kept: bool = False
    ) -> None:
        """Count a result whose `shared` sources, or whose item's own `inputs`, have changed."""
        self._shared |= dict.fromkeys(shared)
        self._inputs |= dict.fromkeys(inputs)
        self.kept += kept
        self.kept_though_stale += kept
        self.stale += not kept

    @property
    def has_news(self) -> bool:
        """Whether there is more to say than that all is kept, or that all is new."""
        return bool(self.stale or self.kept_though_stale or self.unchecked or (self.kept and self.new))

    def line(self) -> str:
        kept = f"kept {_counted(self.kept, 'result')}"
        parts = [f"{kept}, {self.kept_though_stale:,} of them stale" if self.kept_though_stale else kept]
        if self._inputs:
            parts.append(f"{_counted(len(self._inputs), 'input')} changed: {_listed(self._inputs)}")
        if self._shared:
            parts.append(f"{_listed(self._shared)} changed")
        if self.new:
            parts.append(f"{_counted(self.new, 'item')} {'is' if self.new == 1 else 'are'} new")
        if self.unchecked:
            parts.append(f"{_counted(self.unchecked, 'result')} of an earlier release cannot be checked")
        return "; ".join(parts)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _listed(names: Collection[str]) -> str:
    # A file's name may hold a line end or a terminal's escape.
    shown = [
        name if name.isprintable() else ascii(name)
        for name, _ in zip(names, range(_NAMES_SHOWN), strict=False)
    ]
    return ", ".join(shown + ["..."] * (len(names) > _NAMES_SHOWN))
