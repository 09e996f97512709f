"""joblib's tests of `Parallel`, with our backend in the place of loky, which is also the default."""

import importlib
from functools import partial
from pathlib import Path

import joblib
import joblib.testing

from arraynode.joblib import ArraynodeBackend

LEFT_OUT = {
    "It gives no task to a process backend.": """
        test_backend_no_multiprocessing test_backend_hinting_and_constraints_with_custom_backends
        test_batching_auto_threading test_cpu_count test_dask_backend_when_dask_not_installed
        test_default_mp_context test_directly_parameterized_backend_context_manager test_effective_n_jobs_None
        test_invalid_backend test_invalid_backend_hinting_and_constraints test_invalid_batch_size
        test_mutate_input_with_threads test_parallel_return_order_with_return_as_generator_parameter
        test_parameterized_backend_context_manager test_register_parallel_backend test_retrieval_context
        test_zero_worker_backend
    """,
    "It wants loky's name on a class or a process, or the words of loky's message.": """
        test_nested_parallel_warnings test_nested_parallelism_limit test_parallel_pickling
        test_parallel_with_interactively_defined_bound_method_loky
    """,
    "It wants the backend's private pool to be gone after a call. Ours is kept for the next.": """
        test_parallel_as_context_manager
    """,
    "It reads that private pool too, and wants a task's KeyboardInterrupt, which we make a RuntimeError.": """
        test_error_capture
    """,
    "It needs loky's one pool for the whole process. We have one for each backend object.": """
        test_initializer_reused test_loky_reuse_workers test_multiple_generator_call_separated_gc
    """,
    "It wants an array to arrive as a `numpy.memmap` in `temp_folder`. Ours are shared as plain arrays.": """
        test_auto_memmap_on_arrays_from_generator test_memmapping_leaks
    """,
    "It needs an OpenMP helper that joblib's wheel lacks.": "test_parallel_thread_limit",
}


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
# This test is expected to fail only because of a fault in loky.
nested = installed.test_nested_exception_dispatch
nested.pytestmark = [mark for mark in nested.pytestmark if mark.name != "xfail"]
globals().update({name: each for name, each in vars(installed).items() if name.startswith("test_")})
