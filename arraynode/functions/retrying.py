"""Whether a call's exception earns another attempt, and how soon."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, timedelta
from email.utils import parsedate_to_datetime
from operator import attrgetter
from typing import Any

RetryOn = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Exception], object]

_HEADERS = ("headers", "response.headers")


def retry_test(retry_on: RetryOn | None) -> Callable[[Exception], bool]:
    classes: Any = retry_on if isinstance(retry_on, tuple) else (Exception if retry_on is None else retry_on,)
    if all(isinstance(each, type) and issubclass(each, BaseException) for each in classes):
        return lambda error: isinstance(error, classes)
    if callable(retry_on) and not isinstance(retry_on, type):
        return lambda error: bool(retry_on(error))
    raise TypeError(
        f"retry_on must be an exception class, a tuple of them or a predicate, not {retry_on!r:.60}"
    )


def retry_after_seconds(error: Exception) -> float:
    """Return the pause that an error asks for, by `retry_after` or a Retry-After header, or else 0."""
    values = [getattr(error, "retry_after", None)]
    for place in _HEADERS:
        with suppress(Exception):
            headers = attrgetter(place)(error).items()
            values += [value for name, value in headers if str(name).lower() == "retry-after"]
    return max(map(_seconds_in, values))


def _seconds_in(value: Any) -> float:
    if isinstance(value, timedelta):
        return value.total_seconds()
    with suppress(TypeError, ValueError):
        return float(value)
    with suppress(TypeError, ValueError, AttributeError):
        date = parsedate_to_datetime(value)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    return 0
