"""A function's calls on a list of items: what is sent to workers, and what came back."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from arraynode.core.jobs import COMMITTED, Outcome, Verdict
from arraynode.functions.packing import Packer
from arraynode.functions.program import RAISED, RETURNED, SCALARS
from arraynode.functions.worker.errors import describe

_RAISED = Outcome(Verdict.USER, "raised an exception")
_UNSENDABLE = Outcome(Verdict.PERMANENT, "cannot be pickled or unpickled")


class Calls:
    def __init__(
        self,
        function: Callable[[Any], Any],
        items: Sequence[Any],
        on_result: Callable[[int, bytes], None] | None = None,
    ) -> None:
        self.results: dict[int, Any] = {}
        """By index. These are the commit records."""
        self.errors: dict[int, tuple[Exception, str]] = {}
        """By index, the last attempt's exception, and its traceback in the worker if it has one."""
        self._items = items
        self._on_result = on_result
        self._packer = Packer(function, None, elsewhere=False)
        self.greeting = self._packer.packed
        """The first message to each worker."""

    def pickled_item(self, index: int) -> bytes | Outcome:
        item = self._items[index]
        try:
            return pickle.dumps(item) if type(item) in SCALARS else self._packer.dump_item(item)
        except Exception as error:
            self.fail(index, pickle.PicklingError(f"the item cannot be pickled: {describe(error)}"))
            return _UNSENDABLE

    def take_answer(self, index: int, kind: int, body: bytes) -> Outcome:
        if kind != RETURNED:
            self.errors[index] = unpickle_error(body)
            return _RAISED if kind == RAISED else _UNSENDABLE
        try:
            self.results[index] = pickle.loads(body)
        except Exception as error:
            self.fail(index, pickle.UnpicklingError(f"the result cannot be unpickled: {describe(error)}"))
            return _UNSENDABLE
        if self._on_result:
            self._on_result(index, body)
        return COMMITTED

    def fail(self, index: int, error: Exception) -> None:
        self.errors[index] = error, ""


def unpickle_error(body: bytes) -> tuple[Exception, str]:
    pickled, trace = pickle.loads(body)
    try:
        return pickle.loads(pickled), trace
    except Exception as error:
        return pickle.UnpicklingError(f"the exception cannot be unpickled: {describe(error)}"), trace
