"""Turns a function and its items into pickles from which a worker rebuilds them."""

import pickle
import sys
import threading
from collections import Counter
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from typing import Any

from arraynode.functions.packing.buffers import SharedFile, SharedFiles, files_of, shared_bases
from arraynode.functions.packing.snapshots import ModuleSnapshots
from arraynode.functions.packing.tracer import Destination, ItemTracer, ModuleValueTracer, Tracer
from arraynode.functions.worker import generators
from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.forwarding import describe_listeners
from arraynode.functions.worker.pickler import CONTAINERS, DEFINITIONS, Reduced, place_of
from arraynode.functions.worker.settings import Pickled
from arraynode.functions.worker.surroundings import describe_surroundings
from arraynode.functions.worker.unpacking import Package

_OF_A_SCRIPT = ["__file__", "__package__"]
_open_maps = Counter[int]()
"""By the id of a captured generator, how many open maps have it."""
_salts = Counter[int]()
"""By the same ids, how many maps have captured the generator since it was last in no open map."""


class Packer:
    """The pickler of one map or pool. With `is_live`, the user's values are read anew for each function."""

    def __init__(self, *, is_local: bool, shares_disk: bool, is_live: bool = False) -> None:
        self.files = SharedFiles(by_digest=not is_local)
        self._is_local, self._is_live, self._may_detach = is_local, is_live, True
        self._destination = Destination(self.files, shares_disk=shares_disk)
        self._snapshots = ModuleSnapshots(self._destination, self._dump_module_values, self._label_of)
        self._captured: dict[int, tuple[generators.Label, object]] = {}
        self._lock = threading.RLock()

    def package(self, function: object, setup: object) -> tuple[bytes, list[SharedFile]]:
        """Return the package that `Unpacker` takes, and the files that the package names."""
        self._snapshots.has_setup = setup is not None
        # A pool's functions are pickled apart from its setup, so they can share globals only in a module.
        self._may_detach = not (self._is_live and setup)
        pickled, script = self.dump_function((function, setup)), vars(sys.modules["__main__"])
        attributes = {name: script[name] for name in _OF_A_SCRIPT if name in script}
        package = Package(sys.executable, sys.path, sys.argv, attributes, pickled)
        return pickle.dumps(package), list(files_of(pickled))

    def dump_function(self, function: object) -> Pickled:
        try:
            with self._lock:
                if self._is_live and self._snapshots.renew():
                    self._destination.forget_globals()
                value = function, describe_surroundings(is_local=self._is_local), describe_listeners()
                tracer = self._trace(Tracer, value, self._may_detach)
                pickled = self._finish_with_modules(tracer)
                if not self._is_live:
                    self._destination.script_globals |= tracer.script_globals
                return pickled
        except Exception as error:
            raise pickle.PicklingError(f"the function cannot be pickled: {describe(error)}") from error

    def dump_item(self, item: object) -> Pickled:
        with self._lock:
            tracer = self._trace(ItemTracer, item, self._may_detach)
            if tracer.detached and tracer.generators:
                # Each item would have its own copy of a module's generator, and so draw the same numbers.
                tracer = self._trace(ItemTracer, item, False)
            pickled = self._finish_with_modules(tracer)
            if not self._is_live and (classes := self._unsent_classes(tracer)):
                self._send_once(classes)
            return pickled

    @property
    def has_generators(self) -> bool:
        return bool(self._captured)

    def generators_of(self, function: object) -> list[Any]:
        """Return the generators that a function has captured. An inline function may be unpicklable."""
        with suppress(pickle.PicklingError):
            self.dump_function(function)
        return [generator for _, generator in self._captured.values()]

    def close(self, drawn: Container[int] = ()) -> None:
        """Advance the generators that calls have drawn from, which are given by their numbers."""
        for key, (label, generator) in self._captured.items():
            if label.number in drawn:
                generators.advance(generator)
            _open_maps[key] -= 1
            if not _open_maps[key]:
                del _open_maps[key], _salts[key]
        self._captured = {}

    def _unsent_classes(self, tracer: Tracer) -> list[type]:
        return [
            each
            for name, each in tracer.script_globals.items()
            if isinstance(each, type) and place_of(each) == ("__main__", name)
            if name not in self._destination.script_globals
        ]

    def _send_once(self, classes: list[type]) -> None:
        """Send classes of the script with the modules, so that further items need only name them."""
        tracer = self._trace(Tracer, classes, False)
        self._snapshots.cover(tracer.modules, tracer.words)
        self._snapshots.add_script_classes(self._finish(tracer))
        self._destination.script_globals |= tracer.script_globals

    def _dump_module_values(self, values: list[Any], stand_ins: dict[int, Any]) -> tuple[Pickled, Tracer]:
        values = [
            Reduced(stand_ins[id(each)]) if type(each) in CONTAINERS and id(each) in stand_ins else each
            for each in values
        ]
        tracer = self._trace(partial(ModuleValueTracer, stand_ins), values, False)
        return self._finish(tracer), tracer

    def _trace(
        self, make: Callable[..., Tracer], value: object, may_detach: bool, bases: Container[int] = ()
    ) -> Tracer:
        """Pickle a value, and do so again if the pickle turns out to separate what belongs together."""
        tracer = make(self._destination, may_detach, bases)
        try:
            tracer.dump(value)
        except Exception:
            if not tracer.detached:
                raise
            return self._trace(make, value, False)  # An import may build the global that cannot be pickled.
        if any(name in tracer.modules or name in self._destination.sources.found for name in tracer.detached):
            return self._trace(make, value, False)
        if not bases and (bases := shared_bases(tracer.arrays, tracer.kinds)):
            return self._trace(make, value, may_detach, bases)
        return tracer

    def _finish_with_modules(self, tracer: Tracer) -> Pickled:
        if not (tracer.modules or tracer.words):
            return self._finish(tracer)
        self._snapshots.cover(tracer.modules, tracer.words)
        return self._finish(tracer, self._snapshots.latest)

    def _finish(self, tracer: Tracer, modules: tuple[str, str] | None = None) -> Pickled:
        """Add a second pickle, which tells `Unpacker.load` about the objects of the first."""
        labelled = [(self._label_of(each), each) for each in tracer.captured_generators]
        reads_state = not generators.READS_STATE.isdisjoint(self._snapshots.words)
        definitions = {
            name: each for name, each in tracer.script_globals.items() if isinstance(each, DEFINITIONS)
        }
        tracer.dump((labelled, reads_state, tracer.script_names, definitions))
        data = self.files.share(tracer.file.getbuffer()) or tracer.file.getvalue()
        return Pickled(data, [*tracer.buffers.files], modules)

    def _label_of(self, generator: object) -> generators.Label:
        if (key := id(generator)) not in self._captured:
            self._captured[key] = generators.Label(len(self._captured), _salts[key]), generator
            _open_maps[key] += 1
            _salts[key] += 1
        return self._captured[key][0]
