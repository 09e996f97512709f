"""joblib's tests of `Parallel`, with our backend in the place of loky, which is also the default."""

import importlib
from functools import partial
from pathlib import Path

import joblib
import joblib.testing

from arraynode.joblib import ArraynodeBackend

LEFT_OUT = {}


def applies(item):
    """A case that names another backend does not test ours."""
    values = item.callspec.params if hasattr(item, "callspec") else {}
    backend = next(
        (values[name] for name in ("backend", "parent_backend", "outer_backend") if name in values), "loky"
    )
    return backend == "loky"


def with_our_backend(check_subprocess_call, command, **options):
    """A test's script gets the same replacement."""
    prelude = "import arraynode.joblib, joblib\n"
    prelude += "joblib.register_parallel_backend('loky', arraynode.joblib.ArraynodeBackend)\n"
    if command[1] == "-c":
        command[2] = prelude + command[2]
    else:
        Path(command[1]).write_text(prelude + Path(command[1]).read_text())
    check_subprocess_call(command, **options | {"timeout": 120})


joblib.register_parallel_backend("loky", ArraynodeBackend)
joblib.testing.check_subprocess_call = partial(with_our_backend, joblib.testing.check_subprocess_call)
installed = importlib.import_module("joblib.test.test_parallel")
installed.LokyBackend = ArraynodeBackend
globals().update({name: each for name, each in vars(installed).items() if name.startswith("test_")})
