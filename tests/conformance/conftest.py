"""Other projects' tests, run from where they are installed by `nox -s conformance`.

An adapter imports them into its own namespace. Its `LEFT_OUT` gives the names of tests or classes under a
reason, and its `applies` may leave out some of a test's cases.
"""


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        adapter = getattr(item, "module", None)
        if not hasattr(adapter, "LEFT_OUT"):
            return False
        is_listed = {item.originalname, item.parent.name} & {*" ".join(adapter.LEFT_OUT.values()).split()}
        return is_listed or not getattr(adapter, "applies", bool)(item)

    left_out = set(filter(is_left_out, items))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_configure(config):
    for name in "no_cover", "thread_unsafe":
        config.addinivalue_line("markers", f"{name}: joblib's tests use this")
