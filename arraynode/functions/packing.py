"""Turns a function and its items into bytes from which a worker rebuilds them."""

import io
import marshal
import pickle
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

from arraynode.functions.worker.errors import describe


class _FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops the name of the code's file, and a traceback would then show no source.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class Packer:
    """With `elsewhere`, the workers have neither this machine's files nor its `sys.path`."""

    def __init__(
        self, function: Callable[..., Any], setup: Callable[[], Any] | None, *, elsewhere: bool
    ) -> None:
        try:
            _FunctionPickler(pickled := io.BytesIO()).dump((function, setup))
        except Exception as error:
            raise pickle.PicklingError(f"the function cannot be pickled: {describe(error)}") from error
        path = None if elsewhere else sys.path
        self.packed = pickle.dumps((path, sys.argv, _main_classes(), pickled.getvalue()))
        """For `Unpacker`."""

    def dump_item(self, item: object) -> bytes:
        return cloudpickle.dumps(item)  # type: ignore[no-any-return]


def _main_classes() -> set[str]:
    members = list(vars(sys.modules["__main__"]).items())
    return {name for name, value in members if isinstance(value, type) and value.__module__ == "__main__"}
