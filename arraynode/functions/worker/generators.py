"""The random generators that a function has captured. Each call draws from a stream of its own.

The stream follows from the caller's state and the item's index, so no two calls repeat each other, and a
seeded program gives the same results on any number of workers. A copy that a call makes before it draws has
the caller's state, as it would in a loop.
"""

import copy
import copyreg
import gc
import hashlib
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

READS_STATE = frozenset({"getstate", "get_state", "bit_generator"})
"""Code that has one of these words may copy a generator in a way that `copyreg` does not hear of."""
GLOBAL_GENERATORS = ("random", "_inst"), ("numpy.random.mtrand", "_rand")
"""The process-wide generators, of which each worker has its own."""
Key = tuple[int, int]
"""An item's index, and the number of its attempt."""
_SEARCH_DEPTH, _SEARCH_WIDTH = 5, 20_000
_by_id: "WeakValueDictionary[int, CapturedGenerator]" = WeakValueDictionary()
_latest_key: Key | None = None
adopted: "list[CapturedGenerator]" = []
"""The generators that this worker has made itself, as every other worker has."""


class Label(NamedTuple):
    number: int
    """What the caller knows the generator by."""
    salt: int
    """A number that tells the generator's streams from those of another map that is open."""


_UNKNOWN_TO_THE_CALLER = Label(0xFFFFFFFF, 0)


class Loaded(NamedTuple):
    """What a pickle held."""

    value: Any
    generators: "list[CapturedGenerator]"
    reads_state: bool
    """Whether the pickled code may read a generator's state without a copy or a draw."""


def is_generator(value: object) -> bool:
    if issubclass(kind := type(value), random.Random):
        return not issubclass(kind, random.SystemRandom)
    numpy = sys.modules.get("numpy.random")
    names = "Generator", "RandomState", "BitGenerator"
    return numpy is not None and any(issubclass(kind, getattr(numpy, name, ())) for name in names)


def state_of(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    if hasattr(generator, "get_state"):
        return repr(_plain(generator.get_state(legacy=False))).encode()
    bits = getattr(generator, "bit_generator", generator)
    spawned = getattr(getattr(bits, "seed_seq", None), "n_children_spawned", 0)
    return repr((_plain(bits.state), spawned)).encode()


def _plain(state: Any) -> object:
    if isinstance(state, dict):
        return [_plain(each) for each in state.values()]
    return hashlib.sha256(state.tobytes()).digest() if hasattr(state, "tobytes") else state


def _reseed(generator: Any, state: bytes, *key: int) -> None:
    """Reseed a generator with the stream that belongs to a state and a key."""
    seed = int.from_bytes(hashlib.sha256(state + repr(key).encode()).digest())
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif hasattr(generator, "get_state"):
        bits = getattr(sys.modules["numpy.random"], generator.get_state(legacy=False)["bit_generator"])
        generator.set_state({**bits(seed).state, "has_gauss": 0, "gauss": 0.0})
    else:
        bits = getattr(generator, "bit_generator", generator)
        # Unlike a new state, this also renews the seed from which `spawn` makes children.
        type(bits).__init__(bits, seed)


def advance(generator: Any) -> None:
    """Reseed the caller's generator after calls have drawn, so that the next map gets other streams."""
    _reseed(generator, state_of(generator))


class CapturedGenerator:
    """One generator in a worker. Two may share a state, so `begin_call` takes each step for all of them."""

    def __init__(self, label: Label, generator: Any) -> None:
        (self.number, self._salt), self._generator = label, generator
        self._original: Any = None
        """A copy of the generator as the caller and `setup` left it."""
        self._loaded_state = self._first_state = self._state = state_of(generator)
        _by_id[id(generator)] = self

    @property
    def has_drawn(self) -> bool:
        """Whether the latest call has drawn from the generator."""
        return state_of(self._generator) != self._state

    @property
    def is_used(self) -> bool:
        """Whether the latest call or `setup` has drawn from the generator."""
        return self._first_state != self._loaded_state or self.has_drawn

    def keep_original(self) -> None:
        if self._original is None:
            self._original, self._first_state = copy.deepcopy(self._generator), state_of(self._generator)
            copyreg.pickle(type(self._generator), _reduce)

    def start_stream(self, key: Key) -> None:
        _reseed(self._generator, self._first_state, self._salt, *key)

    def note_state(self) -> None:
        self._state = state_of(self._generator)


def _reduce(generator: Any) -> Any:
    """`copy` and `pickle` ask this for each generator of a captured class."""
    captured = _by_id.get(id(generator))
    if captured and captured._original is not None and not captured.has_drawn:
        generator = copy.deepcopy(captured._original)
    return generator.__reduce_ex__(4)


def begin_call(generators: Sequence[CapturedGenerator], key: Key | None) -> None:
    """Start each generator's stream for a call. With no key, the generators stay as they are."""
    global _latest_key
    _latest_key = key
    for each in generators:
        each.keep_original()
    if key:
        for each in generators:
            each.start_stream(key)
    for each in generators:
        each.note_state()


def call_on_trial(generators: Sequence[CapturedGenerator], key: Key, call: Callable[[], Any]) -> Any:
    """Make a call that was begun with no key. If it draws, it is made again with its own streams."""
    try:
        result = call()
        if not any(each.has_drawn for each in generators):
            return result
    except Exception:
        if not any(each.has_drawn for each in generators):
            raise
    begin_call(generators, key)
    return call()


def adopt_generators(made: Iterable[object]) -> None:
    """Treat the generators in what `setup` or a late import has made as captured. The search is bounded."""
    of_the_process = [getattr(sys.modules.get(module), name, None) for module, name in GLOBAL_GENERATORS]
    seen, level, found = set(map(id, of_the_process)), list(made), list[CapturedGenerator]()
    for _ in range(_SEARCH_DEPTH):
        holders = []
        for each in islice(level, _SEARCH_WIDTH):
            if id(each) in seen or id(each) in _by_id:
                continue
            seen.add(id(each))
            if is_generator(each):
                found.append(CapturedGenerator(_UNKNOWN_TO_THE_CALLER, each))
            elif not issubclass(type(each), type | ModuleType | FunctionType):
                holders.append(each)
        level = gc.get_referents(*holders)
    if _latest_key:
        begin_call(found, _latest_key)
    adopted.extend(found)
