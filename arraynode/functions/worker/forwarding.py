"""Takes a worker's log records and warnings to the caller's handlers."""

import logging
import pickle
import sys
import warnings
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

import cloudpickle

from copilot.formats.calls import Kind

Send = Callable[[Kind, bytes, str], None]
"""Takes what the caller is to be told, and the same as a line for a process that cannot reach it."""


def describe_listeners() -> bytes:
    """Describe, in the caller, which log records and warnings the caller wants."""
    loggers = {
        name: (logger.level, logger.propagate, logger.disabled, bool(logger.handlers))
        for name, logger in [("", logging.root), *logging.root.manager.loggerDict.copy().items()]
        if isinstance(logger, logging.Logger)
    }
    filters = [
        (action, message, category.__module__, category.__qualname__, module, line)
        for action, message, category, module, line in warnings.filters
        if isinstance(category, type)
    ]
    return pickle.dumps((logging.root.manager.disable, loggers, filters))


def all_handlers() -> set[logging.Handler]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        each for logger in loggers for each in getattr(logger, "handlers", ()) if type(each) is not _Forwarder
    }


def forward_to_caller(listeners: bytes, send: Send, kept: Container[logging.Handler]) -> None:
    """Send a worker's log records and warnings to the caller.

    The worker's imports have added handlers that the caller has too, so only those in `kept` stay.
    """
    lowest_level, loggers, filters = pickle.loads(listeners)
    logging.disable(lowest_level)
    for name, (level, propagate, disabled, has_handlers) in loggers.items():
        logger = logging.getLogger(name)
        if logger.level != level:  # Each `setLevel` walks all the loggers.
            logger.setLevel(level)
        logger.propagate, logger.disabled = propagate, disabled
        logger.handlers = [each for each in logger.handlers if each in kept]
        if has_handlers:
            logger.addHandler(_Forwarder(name, send))
    warnings.resetwarnings()
    for action, message, home, name, module, line in filters:
        # Importing a category's module for its filter alone could take seconds.
        if category := getattr(sys.modules.get(home), name, None):
            warnings.filters.append((action, message, category, module, line))  # type: ignore[attr-defined]

    def show_warning(message: Warning | str, category: type[Warning], file: str, line: int, *_: Any) -> None:
        body = pickle.dumps((str(message), _pickled(category), file, line))
        send(Kind.WARNED, body, warnings.formatwarning(message, category, file, line))

    warnings.showwarning = show_warning  # type: ignore[assignment]


class _Forwarder(logging.Handler):
    def __init__(self, owner: str, send: Send) -> None:
        super().__init__()
        self._owner, self._send = owner, send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record) + "\n"  # This also fills in `message` and `exc_text`.
            fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
            body = pickle.dumps((self._owner, {name: _pickled(value) for name, value in fields.items()}))
        except Exception:
            self.handleError(record)
        else:
            self._send(Kind.LOGGED, body, line)


def _pickled(value: object) -> bytes:
    try:
        return (
            pickle.dumps(value) if isinstance(value, str | int | float | None) else cloudpickle.dumps(value)
        )
    except Exception:
        return pickle.dumps(repr(value))


def _loaded(pickled: bytes) -> Any:
    with suppress(Exception):
        return pickle.loads(pickled)


def handle_record(body: bytes) -> None:
    """Give a worker's log record to the caller's handlers."""
    owner, fields = pickle.loads(body)
    record = logging.makeLogRecord({name: _loaded(value) for name, value in fields.items()})
    if logging.getLogger(record.name).filter(record):
        for handler in logging.getLogger(owner).handlers:
            if record.levelno >= handler.level:
                handler.handle(record)


def handle_warning(body: bytes, seen: dict[Any, Any]) -> None:
    """Show a worker's warning in the caller. `seen` keeps each worker from repeating the same warning."""
    text, pickled, file, line = pickle.loads(body)
    category = _loaded(pickled)
    # A filter that makes errors has had its turn in the worker, and a category may want other arguments.
    try:
        warnings.warn_explicit(text, category, file, line, registry=seen)
    except Exception:
        warnings.showwarning(text, category if isinstance(category, type) else UserWarning, file, line)
