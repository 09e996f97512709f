"""A worker's side of `packing`: it rebuilds the function and the items, and pickles what goes back."""

import copy
import copyreg
import io
import pickle
import pkgutil
import sys
from typing import Any, BinaryIO

import cloudpickle

from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.imports import ImportWatcher


class Unpacker:
    """One to a process. Its methods are called from several threads."""

    def __init__(self, packed: bytes) -> None:
        path, sys.argv[:], self._main_classes, pickled = pickle.loads(packed)
        sys.path[:] = path or sys.path
        self.function, self.setup = pickle.loads(pickled)
        self._imports = ImportWatcher()  # Last: the caller's fingerprint covers what is loaded until now.

    def load_item(self, pickled: bytes) -> Any:
        return pickle.loads(pickled)

    def dump_result(self, value: object) -> bytes:
        """For `pickle.loads` in the caller, or in a later process that runs the same code."""
        _Pickler(file := io.BytesIO(), self._main_classes).dump(value)
        return file.getvalue()

    def dump_error(self, error: Exception) -> bytes:
        """The same for an exception. It never raises."""
        try:
            return self.dump_result(error)
        except Exception as cause:
            return pickle.dumps(
                pickle.PicklingError(f"{describe(error)} cannot be pickled: {describe(cause)}")
            )

    def new_imports(self) -> dict[str, str]:
        """The user's own files that were imported from disk since the last call, with their digests."""
        return self._imports.take()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BinaryIO, main_classes: set[str]) -> None:
        super().__init__(file)
        self._main_classes = main_classes

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            # By value, a stored result would come back to a later process as an instance of a lookalike.
            name = value.__qualname__
            if name.partition(".")[0] in self._main_classes and "<locals>" not in name:
                return pkgutil.resolve_name, (f"__main__:{name}",)
        if isinstance(value, BaseException) and not _survives_copying(value):
            return copyreg.__newobj__, (type(value),), {**vars(value), "args": value.args}  # type: ignore[attr-defined]
        return super().reducer_override(value)


def _survives_copying(error: BaseException) -> bool:
    """Pickle calls an exception's class with its `args`, which many an `__init__` does not expect."""
    try:
        return str(copy.copy(error)) == str(error)
    except Exception:
        return False
