"""Reads from a function's bytecode which variables and modules it uses."""

import dis
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise, takewhile
from types import CodeType

from arraynode.functions.worker.imports import code_digest

Chain = tuple[str, ...]
"""The attributes that are read straight after a value is loaded: `a.b.c` gives `a` the chain (b, c).

Only the value at a chain's end can be passed on, so the load reaches nothing else of `a`.
"""


class Uses:
    """The variables, imports and words that some code uses, including the code nested in it."""

    def __init__(self, code: CodeType) -> None:
        self.digest = code_digest(code)
        self.globals: dict[str, list[Chain]] = defaultdict(list)
        self.locals: dict[str, list[Chain]] = defaultdict(list)
        self.stored_globals: list[str] = []
        self.imports: list[tuple[str, Chain, str | None]] = []
        """For each import: the module, the attributes that lead to the value, and the local variable."""
        self.words: set[str] = set()
        """Every name and every string in the code."""
        for each in nested_code(code):
            steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
            self._read_loads(steps)
            self._read_imports(steps, each)
            self.stored_globals += [step.argval for step in steps if step.opname == "STORE_GLOBAL"]
            self.words |= {step.argval for step in steps if isinstance(step.argval, str)}
        # A string may name a variable, as in DataFrame.query("a < @MAX").
        for name in re.findall(r"@(\w+)", " ".join(sorted(self.words))):
            self.globals[name].append(())

    def _read_loads(self, steps: list[dis.Instruction]) -> None:
        for at, step in enumerate(steps):
            if kind := re.search("LOAD_.*(GLOBAL|NAME|FAST|DEREF)", step.opname):
                loads = self.globals if kind[1] in ("GLOBAL", "NAME") else self.locals
                reads = takewhile(lambda s: s.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps[at + 1 : at + 9])
                # From Python 3.13, one instruction can name two variables.
                *others, name = step.argval if isinstance(step.argval, tuple) else [step.argval]
                loads[name].append(tuple(read.argval for read in reads))
                for other in others:
                    loads[other].append(())

    def _read_imports(self, steps: list[dis.Instruction], code: CodeType) -> None:
        for at, (step, after) in enumerate(pairwise(steps)):
            if step.opname == "IMPORT_NAME":
                module, is_from = "." * steps[at - 2].argval + step.argval, steps[at - 1].argval
            if step.opname in ("IMPORT_NAME", "IMPORT_FROM") and after.opname.startswith("STORE"):
                is_local = after.opname in ("STORE_FAST", "STORE_DEREF")
                local = after.argval if is_local and after.argval not in code.co_freevars else None
                if is_from:
                    self.imports.append((module, (step.argval,), local))
                else:
                    top, *rest = module.split(".")
                    self.imports.append((top, tuple(rest) if step.opname == "IMPORT_FROM" else (), local))


uses_of = functools.lru_cache(4096)(Uses)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
