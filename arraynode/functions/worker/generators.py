"""The random generators that a function has captured. Each call draws from a stream of its own.

The stream follows from the caller's state and the item's index, so no two calls repeat each other, and a
seeded program gives the same results on any number of workers. A copy that a call makes before it draws has
the caller's state, as it would in a loop.
"""

import copy
import copyreg
import hashlib
import pickle
import random
import sys
from typing import Any
from weakref import WeakValueDictionary

READS_STATE = frozenset({"getstate", "get_state", "bit_generator"})
"""Code that has one of these words may copy a generator in a way that `copyreg` does not hear of."""
_by_id: "WeakValueDictionary[int, CapturedGenerator]" = WeakValueDictionary()


def is_generator(value: object) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = [getattr(numpy, name, random.Random) for name in ("Generator", "RandomState", "BitGenerator")]
    return issubclass(type(value), (random.Random, *kinds))


def _state_of(generator: Any) -> bytes:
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


def reseed(generator: Any, state: bytes, *key: int) -> None:
    """Start the stream that belongs to a state and a key."""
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
    """In the caller, after calls have drawn: its next map must not get the same streams."""
    reseed(generator, _state_of(generator))


class CapturedGenerator:
    """One generator in a worker. `number` is what the caller knows it by."""

    def __init__(self, number: tuple[int, int], generator: Any) -> None:
        (self.number, self._salt), self._generator = number, generator
        self._original: Any = None
        self._first_state = self._state = b""

    def begin(self, key: tuple[int, int] | None) -> None:
        """Before a call. With no key, the generator stays as the caller and `setup` left it."""
        if self._original is None:
            self._original, self._first_state = copy.deepcopy(self._generator), _state_of(self._generator)
            _by_id[id(self._generator)] = self
            copyreg.pickle(type(self._generator), _reduce)
        if key:
            reseed(self._generator, self._first_state, self._salt, *key)
        self._state = _state_of(self._generator)

    @property
    def has_drawn(self) -> bool:
        return bool(self._state) and _state_of(self._generator) != self._state


def _reduce(generator: Any) -> Any:
    """`copy` and `pickle` ask this for each generator of a captured class."""
    if (captured := _by_id.get(id(generator))) and not captured.has_drawn:
        generator = copy.deepcopy(captured._original)
    return generator.__reduce_ex__(4)
