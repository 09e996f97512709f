"""Turns a function and its items into bytes from which a worker rebuilds them."""

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from arraynode.functions.module_copies import ModuleCopies
from arraynode.functions.tracing import OwnObjects, TracingPickler
from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.unpacking import load_with_modules


class Packer:
    """With `elsewhere`, the workers have neither this machine's files nor its `sys.path`."""

    def __init__(
        self, function: Callable[..., Any], setup: Callable[[], Any] | None, *, elsewhere: bool
    ) -> None:
        self._own = own = OwnObjects()
        self._copies = ModuleCopies(own, elsewhere=elsewhere)
        try:
            pickled, pickler = self._dump_function((function, setup))
        except Exception as error:
            raise pickle.PicklingError(f"the function cannot be pickled: {describe(error)}") from error
        self._sent = self._copies.needed_by(pickler.needs)
        self._script_definitions = pickler.script_definitions
        self._extras: dict[object, bytes | None] = {}
        main = vars(sys.modules["__main__"]).copy()
        script = {name: main[name] for name in ("__file__", "__package__") if name in main}
        classes = {
            name for name, each in main.items() if isinstance(each, type) and each.__module__ == "__main__"
        }
        path, not_sent = None if elsewhere else sys.path, own.modules.keys() - self._sent.keys()
        self.packed = pickle.dumps((path, sys.argv, script, classes, self._sent, not_sent, pickled))
        """For `Unpacker`."""

    def dump_item(self, item: object) -> bytes:
        pickler = TracingPickler(file := io.BytesIO(), self._own, attached=self._sent, is_item=True)
        pickler.known = self._script_definitions
        pickler.dump(item)
        if not (needs := pickler.needs).modules and not needs.code:
            return file.getvalue()
        key = frozenset(needs.modules), frozenset(needs.code)
        if key not in self._extras:
            extra = {
                name: each for name, each in self._copies.needed_by(needs).items() if name not in self._sent
            }
            self._extras[key] = pickle.dumps(extra) if extra else None
        if copies := self._extras[key]:
            return pickle.dumps(_Call(load_with_modules, copies, file.getvalue()))
        return file.getvalue()

    def _dump_function(self, functions: object) -> tuple[bytes, TracingPickler]:
        """A lambda takes only the globals that it uses, unless they cannot travel or its module does too."""
        try:
            pickled, pickler = self._dump(functions, attached=())
        except Exception:
            return self._dump(functions, attached=self._own.modules)
        if shared := pickler.detached & pickler.needs.modules:
            return self._dump(functions, attached=shared)
        return pickled, pickler

    def _dump(self, functions: object, attached: Any) -> tuple[bytes, TracingPickler]:
        pickler = TracingPickler(file := io.BytesIO(), self._own, attached=attached)
        pickler.dump(functions)
        pickler.dump((pickler.script_definitions.copy(), pickler.generators.copy()))
        return file.getvalue(), pickler


class _Call:
    """Unpickles to the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call
