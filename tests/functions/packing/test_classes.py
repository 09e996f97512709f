"""Classes of each kind work in a call, as items and as results, from a script and from a module."""

import sys

import pytest

KINDS = {
    "dataclasses and attrs": """
import attrs, dataclasses, typing
@dataclasses.dataclass
class Config:
    rate: float = 0.1
    layers: list = dataclasses.field(default_factory=lambda: [1])
    count: typing.ClassVar[int] = 0
@dataclasses.dataclass(frozen=True, slots=True, order=True)
class Key: name: str
@attrs.define
class Job:
    size: int = attrs.field(default=1, converter=int, validator=attrs.validators.ge(0))
@attrs.frozen
class Tag: name: str
CONFIG, JOB, BY_KEY = Config(), Job(), {Key("a"): 1, Tag("b"): 2}
def f(item):
    made = dataclasses.replace(CONFIG, layers=[]), attrs.evolve(JOB), Job("3")
    found = BY_KEY[Key("a")], BY_KEY[Tag("b")]
    return item, made, found, vars(Config(2)), dataclasses.asdict(CONFIG), Config.count
ITEMS = [Config(3), Key("b"), Job(2), Tag("c")]
def change(): CONFIG.rate, Config.count, JOB.size = 0.5, 4, 7
""",
    "enums": """
import enum
class Planet(enum.Enum):
    EARTH = (6, 2)
    def __init__(self, mass, radius): self.mass, self.radius = mass, radius
    @property
    def density(self): return self.mass / self.radius
class Mode(enum.Flag): READ, WRITE = 1, 2
class Level(enum.IntEnum):
    LOW = 1
    LEAST = 1
class Name(enum.StrEnum): A = enum.auto()
DEFAULT = Mode.READ
def f(item):
    return item, Planet.EARTH.density, DEFAULT, ~Mode.READ, Level.LEAST + 1, Name("a"), list(Mode), Mode(3)
ITEMS = [Planet.EARTH, Mode.READ | Mode.WRITE, Level.LOW, Name.A]
def change():
    global DEFAULT
    DEFAULT = Mode.READ | Mode.WRITE
""",
    "tuples, ABCs, generics and slots": """
import abc, collections, typing
T, P = typing.TypeVar("T"), typing.ParamSpec("P")
def passed(*args: P.args): return args
Pair, UserId = collections.namedtuple("Couple", "a b"), typing.NewType("UserId", int)
class Point(typing.NamedTuple):
    x: int
    y: int = 2
    def total(self): return self.x + self.y
class Movie(typing.TypedDict): name: str
@typing.runtime_checkable
class Sized(typing.Protocol):
    def area(self): ...
class Shape(abc.ABC, typing.Generic[T]):
    @abc.abstractmethod
    def area(self): ...
class Square(Shape[int]):
    __slots__ = ("side",)
    def __init__(self, side): self.side = side
    def area(self): return self.side**2
    def __eq__(self, other): return self.side == other.side
class Single(type):
    made = {}
    def __call__(cls): return cls.made.get(cls) or cls.made.setdefault(cls, super().__call__())
class Options(metaclass=Single): level = 1
class Positive:
    def __set_name__(self, owner, name): self.name = "_" + name
    def __get__(self, instance, owner): return getattr(instance, self.name, 1)
class Account: balance = Positive()
class Attributes(dict):
    __getattr__ = dict.__getitem__
UNIT, Alias, FLAGS = Square(1), list[Point] | None, Attributes(a=1)
def f(item):
    kinds = isinstance(item, Shape), isinstance(item, Sized), isinstance(item, Point)
    made = Point(1).total(), Movie(name="a"), passed(UserId(1))
    return item, kinds, made, UNIT.area(), Options().level, Account().balance
ITEMS = [Point(1), Square(2), Pair(1, 2)]
def change(): UNIT.side, Options().level = 3, 5
""",
    "pydantic": """
import pydantic
class Inner(pydantic.BaseModel): size: int = 1
class Settings(pydantic.BaseModel):
    name: str = "a"
    inner: Inner = Inner()
    _secret: int = pydantic.PrivateAttr(1)
    @pydantic.field_validator("name")
    @classmethod
    def upper(cls, name): return name.upper() + SUFFIX
SETTINGS, SUFFIX, ADAPTER = Settings(), "", pydantic.TypeAdapter(list[Inner])
def f(item):
    made = Settings(name="b", inner={"size": "2"})
    return item, made, SETTINGS.model_dump(), SETTINGS._secret, ADAPTER.validate_python([{}])
ITEMS = [Settings(name="c")]
def change():
    global SUFFIX
    SETTINGS.inner.size, SETTINGS._secret, SUFFIX = 5, 2, "!"
""",
    "a model and its optimizer": """
import numpy as np
class Model:
    def __init__(self):
        self.flat = np.zeros(4)
        self.weights, self.bias = self.flat[:3], np.zeros(1)
class Optimizer:
    def __init__(self, parameters): self.parameters = parameters
MODEL, THETA = Model(), np.zeros(200_000)
OPTIMIZER, TAIL = Optimizer([MODEL.flat, MODEL.bias]), THETA[::-2]
def f(x):
    for each in (*OPTIMIZER.parameters, THETA[1:]):
        each[:] = x
    return MODEL.weights.tolist(), MODEL.bias.tolist(), TAIL[0], THETA[0]
ITEMS = [1, 2]
def change(): MODEL.flat[:] = THETA[:] = 9
""",
    "pandas": """
import pandas as pd
TABLE = pd.DataFrame({"key": list("aab"), "value": [1.0, 2.0, None]}, pd.date_range("2020", periods=3))
LIMIT, GROUPS, LAZY_COPY = 0, TABLE.groupby("key"), TABLE.reset_index(drop=True)
def f(item):
    LAZY_COPY.iloc[0, 1] = 9
    return item.to_csv(), TABLE.query("value > @LIMIT").to_csv(), GROUPS.size().to_dict(), TABLE.to_csv()
ITEMS = [TABLE.iloc[:2], TABLE.key.astype("category")]
def change():
    global LIMIT
    TABLE["more"], LIMIT = 1, 1
""",
}
if sys.version_info >= (3, 12):
    KINDS["type statements"] = """
import dataclasses
type Tree = list[Tree] | int
type Pair[T] = tuple[T, T]
@dataclasses.dataclass
class Box[T]: value: Pair[T]
def f[T, **P](x: Tree) -> Box[T]: return Box((x, x))
ITEMS = [1, Box((2, 3))]
def change(): pass
"""


@pytest.mark.parametrize("kind", KINDS)
def test_in_a_script(run_program, kind):
    run_program(f"{KINDS[kind]}\nchange()\nsame(f, ITEMS)")


@pytest.mark.parametrize("kind", KINDS)
def test_in_a_module(run_program, kind):
    run_program(f"--- lib.py{KINDS[kind]}---\nimport lib\nlib.change()\nsame(lib.f, lib.ITEMS)")


def test_closures_share_their_variables(run_program):
    run_program("""
def make():
    best = None
    def note(x):
        nonlocal best
        best = x
    def f(x): return note(x), best
    return f
same(make())
""")


def test_a_class_of_the_script_that_only_items_bring(run_program):
    run_program("""
import dataclasses
SCALE = 3
@dataclasses.dataclass
class Row:
    x: int
    def scaled(self): return Row(self.x * SCALE)
same_anywhere(lambda row: row.scaled(), [Row(x) for x in range(50)])
def redefined():
    global Row
    for unit in range(3):
        class Row: size = unit
        yield from (Row(), Row())
assert arraynode.map(lambda row: row.size, redefined(), parallelism=1) == [0, 0, 1, 1, 2, 2]
""")
