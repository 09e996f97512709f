"""How the values of flags are spelled: pairs and times."""

from collections.abc import Sequence

from copilot.formats.values import parse_duration


def pairs(flag: str, texts: Sequence[str], separator: str, what: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts:
        name, separated, value = text.partition(separator)
        if not (name and separated):
            raise ValueError(f"{flag} takes NAME{separator}{what}, not {text!r:.60}")
        if name in found:
            raise ValueError(f"{flag} names {name!r} twice")
        found[name] = value
    return found


def time_limit(flag: str, text: str | None, default: float | None = None) -> float | None:
    """Seconds, or None for no limit."""
    if text is None:
        return default
    if text.strip().lower() == "off":
        return None
    try:
        seconds = parse_duration(text)
    except ValueError:
        seconds = 0
    if seconds <= 0:
        raise ValueError(f"{flag} takes a time above 0, such as 30s or 1h30m, or off, not {text!r:.60}")
    return seconds
