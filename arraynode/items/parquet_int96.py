"""Exact values for INT96, the timestamps that Spark, Hive and Impala write.

pyarrow reads them either as microseconds, which drops three digits, or as nanoseconds, which wrap round
outside the years 1677 to 2262. The two readings together give the value.
"""

import base64
from typing import Any

import pyarrow as pa

from arraynode.items.parquet_values import moment_text, timestamp_text, value_of

_WRAP = 2**64


class Int96Column:
    def __init__(self, metadata: Any, name: str) -> None:
        self._is_from_arrow = (metadata.created_by or "").startswith("parquet-cpp")
        self._may_have_nanoseconds = True
        if stored := (metadata.metadata or {}).get(b"ARROW:schema"):
            written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored)))
            self._may_have_nanoseconds = name not in written.names or "[ns" in str(written.field(name).type)

    def value(self, in_microseconds: Any, in_nanoseconds: Any, field: Any) -> Any:
        """Return a row's value from its two readings. A list or struct may hold several timestamps."""
        found: list[Any] = []
        value_of(in_nanoseconds, field, found.append)
        wrapped = iter(found)
        return value_of(in_microseconds, field, lambda timestamp: self._text(timestamp, next(wrapped)))

    def _text(self, coarse: Any, wrapped: Any) -> str:
        if coarse.type == wrapped.type:  # This part of a struct is not stored as INT96.
            return timestamp_text(coarse)
        extra = (wrapped.value - 1000 * coarse.value) % _WRAP
        exact = 1000 * coarse.value + extra
        # For a date before 1970, older versions of Arrow wrote a negative time of day, which reads as 584
        # years later. Such a value is recognised by nanoseconds that the writer cannot have had.
        could_be_written = not extra or (self._may_have_nanoseconds and exact == wrapped.value)
        if self._is_from_arrow and not could_be_written:
            exact -= _WRAP
        return moment_text(exact, coarse.type)
