"""What the readers of workbooks and of Parquet share."""

from datetime import datetime, time, timedelta
from decimal import Decimal


def cell_text(value: object) -> str:
    match value:
        case bool():
            return str(value).upper()
        case float():
            return repr(value).removesuffix(".0")
        case Decimal():
            return format(value, "f")
        case bytes():
            return value.decode()
        case timedelta():
            return cell_text(value.total_seconds())
        case datetime():
            is_day = value.tzinfo is None and value.time() == time()
            return (value.date() if is_day else value).isoformat()
    return str(value)


def check_unpacked(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise ValueError(f"it unpacks past the limit of {limit:,} {unit}")


def left_out(column: str, problem: str) -> str:
    """Return the note on an unused column that is dropped, and that would get its file refused if used."""
    return f"the column {column!r:.60} is left out, as the map does not use it and {problem}"


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200] or type(error).__name__
