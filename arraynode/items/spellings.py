"""Turns the ways people write numbers, dates and booleans into the one way that the copilot reads.

Each function returns text that it does not know unchanged, and raises ValueError for what is ambiguous.
"""

import re

_BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "y", "on", "1", "wahr", "ja", "vrai", "oui", "verdadero"], "true"),
    **dict.fromkeys(["false", "f", "no", "n", "off", "0", "falsch", "nein", "faux", "non", "falso"], "false"),
}
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3], name[:4])
}

THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = re.compile(
    r"(?P<sign>[+-]?)(?P<whole>\d*|[1-9]\d{0,2}(?P<group>[.,' \u2019\xa0\u202f])\d{3}(?:(?P=group)\d{3})*)"
    r"(?:(?P<mark>[.,])(?P<fraction>\d+))?(?P<exponent>[eE][+-]?\d+)?"
)
_CLOCK = (
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?P<second>:\d\d(?:[.,]\d+)?)?\s*(?P<half>[AP]M)?"
    r"\s*(?P<zone>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?)?"
)
_DATES = [
    re.compile(day + _CLOCK, re.IGNORECASE)
    for day in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
        r"(?P<first>\d\d?)[-/](?P<other>\d\d?)[-/](?P<year>\d{4})",
        r"(?:[a-z]+, )?(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[- ](?P<month>[a-z]+)\.?,?[- ](?P<year>\d{4})",
        r"(?:[a-z]+, )?(?P<month>[a-z]+)\.? (?P<day>\d\d?)(?:st|nd|rd|th)?,? (?P<year>\d{4})",
    )
]


def boolean(text: str) -> str:
    return _BOOLEANS.get(text.lower(), text)


def decimal(text: str) -> str:
    text = text.replace("\u2212", "-")
    if "," in text and THOUSANDS_OR_DECIMALS.fullmatch(text):
        raise ambiguous_number(text)
    match = _NUMBER.fullmatch(text)
    if not match or (match["group"] and match["group"] == match["mark"]):
        return text
    whole = re.sub(r"\D", "", match["whole"]) if match["group"] else match["whole"]
    fraction = f".{match['fraction']}" if match["mark"] else ""
    return f"{match['sign']}{whole}{fraction}{match['exponent'] or ''}"


def whole(text: str) -> str:
    if text.isdigit():
        return text
    if THOUSANDS_OR_DECIMALS.fullmatch(text):
        raise ambiguous_number(text)
    match = re.fullmatch(r"([+-]?\d+)(?:\.0+)?", decimal(text))
    return match[1] if match else text


def has_decimal_comma(text: str) -> bool:
    match = _NUMBER.fullmatch(text.replace("\u2212", "-")) if "," in text else None
    return match is not None and match["mark"] == ","


def ambiguous_number(text: str) -> ValueError:
    thousands, decimals = re.sub("[.,]", "", text), text.replace(",", ".")
    return ValueError(
        f"{text!r} is ambiguous: its mark may set off thousands ({thousands}) or decimals ({decimals})"
    )


def duration(text: str) -> str:
    if match := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)", text):
        return f"{match[1]}h{match[2]}m{match[3].replace(',', '.')}s"
    if re.fullmatch(r"\d+:\d\d", text):
        raise ValueError(f"{text!r} is ambiguous: write hours:minutes:seconds, or units as in 1m30s")
    return decimal(text)


def moment(text: str) -> str:
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _DATES)), None)
    if match is None:
        return text
    parts = match.groupdict(default="")
    if "first" in parts:
        month, day = _month_and_day(int(parts["first"]), int(parts["other"]), text)
    else:
        name = parts["month"].lower()
        month, day = int(name) if name.isdigit() else _MONTHS.get(name, 0), int(parts["day"])
    hour = int(parts["hour"] or 0)
    if not month or (parts["half"] and not 1 <= hour <= 12):
        return text
    if parts["half"]:
        hour = hour % 12 + (12 if parts["half"].upper() == "PM" else 0)
    clock = f"{hour:02}:{parts['minute'] or '00'}{parts['second'].replace(',', '.') or ':00'}"
    zone = "Z" if parts["zone"].isalpha() else parts["zone"]
    return f"{parts['year']}-{month:02}-{day:02}T{clock}{zone}"


def _month_and_day(first: int, other: int, text: str) -> tuple[int, int]:
    if first != other and max(first, other) <= 12:
        raise ValueError(f"{text!r} is ambiguous: the day or the month may come first; write YYYY-MM-DD")
    return min(first, other), max(first, other)
