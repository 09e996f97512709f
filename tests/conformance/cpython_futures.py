"""CPython's tests of a `ProcessPoolExecutor` that spawns its workers, with `arraynode.Pool` in its place."""

import importlib
import pkgutil
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from pickle import PicklingError, UnpicklingError

from test.support import script_helper

import arraynode

LEFT_OUT = {
    "It reads the executor's private table of processes, or its private thread.": """
        test_context_manager_shutdown test_del_shutdown test_shutdown_no_wait test_processes_terminate
        test_idle_process_reuse_one test_idle_process_reuse_multiple test_saturation
        test_shutdown_deadlock_pickle test_killed_child
    """,
    "It patches private parts of the standard library's executor.": """
        test_python_finalization_error test_gh105829_should_not_deadlock_if_wakeup_pipe_full
    """,
    "`Pool` has no `max_tasks_per_child`.": """
        test_max_tasks_per_child test_max_tasks_per_child_defaults_to_spawn_context
        test_max_tasks_early_shutdown test_shutdown_gh_132969_case_1 test_shutdown_gh_132969_case_2
    """,
    "It wants a private class as the cause. Our exceptions have the worker's traceback as a note.": """
        test_traceback
    """,
    "It wants `BrokenProcessPool` after a crash, where only that call fails, with `ChildProcessError`.": """
        test_shutdown_deadlock test_crash_big_data
    """,
    "It gives the initializer a `multiprocessing.Queue`, which only that module's children can inherit.": """
        ProcessPoolSpawnFailingInitializerTest
    """,
    "It is for Windows.": "test_max_workers_too_large",
}
# These tests check that nothing hangs. Where the standard pool breaks, ours fails only the one call, and it
# never raises a worker's SystemExit in the caller.
OUR_ERRORS = {
    BrokenProcessPool: (BrokenProcessPool, ChildProcessError, UnpicklingError),
    SystemExit: (RuntimeError, PicklingError),
}


class AdaptedPool(arraynode.Pool):
    def __init__(self, max_workers=None, mp_context=None, **options):
        super().__init__(max_workers, **options)


def with_our_pool(assert_python_ok, flag, script):
    """A test's script imports the executor by its name from `concurrent.futures`."""
    root = str(Path(__file__).parents[2])
    prelude = (
        f"import multiprocessing, sys; sys.path.append({root!r}); import tests.conformance.cpython_futures\n"
    )
    return assert_python_ok(flag, prelude + script)


def adapted(case):
    class Adapted(case):
        executor_type = AdaptedPool

        def setUp(self):
            """The standard pool counts calls as running before any worker is up, and some tests need one."""
            super().setUp()
            self.executor.submit(int).result()

        def _check_crash(self, error, *args, **options):
            super()._check_crash(OUR_ERRORS.get(error, error), *args, **options)

    return Adapted


def installed_cases():
    """They are one module in older versions, and a package in newer ones."""
    top = importlib.import_module("test.test_concurrent_futures")
    names = [each.name for each in pkgutil.iter_modules(getattr(top, "__path__", []), f"{top.__name__}.")]
    for module in (top, *map(importlib.import_module, names)):
        for name, case in vars(module).items():
            if name.startswith("ProcessPoolSpawn") and name.endswith("Test"):
                yield name, adapted(case)


futures.AdaptedPool, futures.ProcessPoolExecutor = AdaptedPool, partial(AdaptedPool)
script_helper.assert_python_ok = partial(with_our_pool, script_helper.assert_python_ok)
globals().update(installed_cases())
