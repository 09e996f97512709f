"""Writes the examples in installed docstrings as the functions of a script, which nobody here wrote.

Each function runs one docstring's examples, and returns what they showed: values, prints and exceptions.
"""

import ast
import doctest
import importlib
import re
import textwrap

STANDARD_LIBRARY = (
    "_pydecimal",
    "_threading_local",
    "ast",
    "builtins",
    "collections",
    "difflib",
    "enum",
    "fractions",
    "hashlib",
    "heapq",
    "http.cookies",
    "ipaddress",
    "json",
    "pickletools",
    "statistics",
    "textwrap",
    "uuid",
)
NUMPY = ("numpy", "numpy.fft", "numpy.linalg", "numpy.ma", "numpy.polynomial.polynomial")
# These examples reach outside their process, draw random numbers, read unset memory or change a setting.
_UNFIT = re.compile(
    r"https?:|ftp:|DataSource|matplotlib|plt\b|input\(|help\(|random|rng|empty|ndarray\(|uuid[14]"
    r"|set_?(err|print|buf|context|default)|getcontext\(|show_(config|runtime)"
)
_OPENING = """\
import contextlib, importlib, io, warnings
import numpy
import numpy as np

@contextlib.contextmanager
def noting(shown):
    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings(action="ignore"):
        try:
            yield
        except Exception as error:
            shown.append(f"{type(error).__name__}: {error}")
    shown.append(printed.getvalue())

EXAMPLES = {}
"""


def script():
    """The source of a script whose `EXAMPLES` holds the functions, by the names of their docstrings."""
    parts, seen = [_OPENING], set()
    for module in map(importlib.import_module, STANDARD_LIBRARY + NUMPY):
        for name, docstring in _docstrings(module):
            if docstring not in seen and (function := _function(module, docstring, len(parts))):
                parts.append(f"{function}\nEXAMPLES[{name!r}] = example_{len(parts)}\n")
            seen.add(docstring)
    return "\n".join(parts)


def _docstrings(module):
    yield module.__name__, module.__doc__ or ""
    for name, value in sorted(vars(module).items()):
        members = sorted(vars(value).items()) if isinstance(value, type) else []
        for suffix, each in [("", value), *((f".{member}", each) for member, each in members)]:
            if isinstance(docstring := getattr(each, "__doc__", None), str):
                yield f"{module.__name__}.{name}{suffix}", docstring


def _function(module, docstring, number):
    try:
        sources = [example.source for example in doctest.DocTestParser().get_examples(docstring)]
        if not sources or _UNFIT.search("".join(sources)):
            return None
        trees = list(map(ast.parse, sources))
        names = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
        # As under doctest, the standard library's examples see the names of their own module.
        own = names & vars(module).keys() if module.__name__ in STANDARD_LIBRARY else ()
        lines = ["_shown = []", *(f"from {module.__name__} import {name}" for name in sorted(own))]
        lines += [_noted(statement) for tree in trees for statement in tree.body]
        function = f"def example_{number}():\n" + textwrap.indent(
            "\n".join([*lines, "return _shown"]), "    "
        )
        compile(function, "<example>", "exec")
    except (SyntaxError, ValueError):
        return None
    return function


def _noted(statement):
    source = ast.unparse(statement)
    source = f"_shown.append(repr(({source})))" if isinstance(statement, ast.Expr) else source
    return f"with noting(_shown):\n{textwrap.indent(source, '    ')}"
