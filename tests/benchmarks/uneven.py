"""Real work on files of very different sizes: the sources of Python's standard library."""

import ast
import subprocess
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path

import arraynode
from tests.benchmarks.commands import ARRAYNODE
from tests.benchmarks.harness import Pair, timed

LIBRARY = Path(sysconfig.get_path("stdlib"))
# The library's own tests have files that are broken on purpose.
LEFT_OUT = {"site-packages", "test", "tests", "idle_test"}


def sources():
    paths = sorted(LIBRARY.rglob("*.py"))
    return [str(path) for path in paths if LEFT_OUT.isdisjoint(path.relative_to(LIBRARY).parts)]


def described(paths):
    return f"{len(paths):,} files of up to {max(Path(path).stat().st_size for path in paths) // 1000} KB"


def count_nodes(path):
    return sum(1 for _ in ast.walk(ast.parse(Path(path).read_bytes())))


@contextmanager
def compressing():
    paths, printed = sources(), set()

    def seconds_of(*command):
        with tempfile.TemporaryDirectory() as scratch:
            given = {"cwd": scratch, "input": "\n".join(paths).encode(), "capture_output": True}
            seconds = timed(lambda: printed.add(subprocess.run(command, check=True, **given).stdout))
        assert len(printed) == 1
        return seconds

    yield Pair(
        f"xz of {described(paths)}, 2 at a time",
        "parallel",
        lambda: seconds_of(ARRAYNODE, "run", "--dir=run", "--items=-", "-j2", "--", "xz", "-c", "{{item}}"),
        lambda: seconds_of("parallel", "--joblog", "log", "--keep-order", "-j2", "xz", "-c"),
        target_ratio=1,
    )


@contextmanager
def parsing():
    from joblib import Parallel, delayed
    from joblib.externals.loky import get_reusable_executor

    paths = sources()
    expected = list(map(count_nodes, paths))

    def with_joblib():
        results = Parallel(2)(delayed(count_nodes)(path) for path in paths)
        get_reusable_executor(reuse=True).shutdown()
        return results

    def seconds_of(run):
        results = []
        seconds = timed(lambda: results.extend(run()))
        assert results == expected
        return seconds

    yield Pair(
        f"parsing {described(paths)}, on 2 workers",
        "joblib",
        lambda: seconds_of(lambda: arraynode.map(count_nodes, paths, parallelism=2, progress=False)),
        lambda: seconds_of(with_joblib),
        target_ratio=1,
    )
