"""Other projects' tests, run from where they are installed by `nox -s conformance`.

An adapter imports them into its own namespace. Its `LEFT_OUT` names tests or classes, under the reason for
which they are left out. If a test has several cases, all but one are marked `slow`.
"""

import pytest

BACKEND_PARAMETERS = ("backend", "parent_backend", "outer_backend")


def pytest_configure(config):
    for name in "no_cover", "thread_unsafe":
        config.addinivalue_line("markers", f"{name}: joblib's tests use this")


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def is_left_out(item):
    """Our backend has loky's name in joblib's tests, so a case that names another does not test ours."""
    listed = " ".join(item.module.LEFT_OUT.values()).split()
    is_of_another = any(parameters(item).get(name, "loky") != "loky" for name in BACKEND_PARAMETERS)
    return is_of_another or item.originalname in listed or item.parent.name in listed


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    adapted = [item for item in items if hasattr(getattr(item, "module", None), "LEFT_OUT")]
    left_out, seen = set(filter(is_left_out, adapted)), set()
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    for item in adapted:
        if item in left_out or not parameters(item):
            continue
        if parameters(item).get("n_jobs", 2) != 2 or item.originalname in seen:
            item.add_marker("slow")
        else:
            seen.add(item.originalname)
