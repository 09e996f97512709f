"""Functions in residents: on this machine, under a backend of one's own, on Slurm and in pods.

Each function is nested, so that it travels without this module. None uses `assert`, which pytest rewrites
into code that needs pytest.
"""

import atexit
import ctypes
import os
import runpy
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from attrs import evolve

from arraynode import (
    ArrayNode,
    ArraySpec,
    Host,
    KubernetesExecutor,
    LocalExecutor,
    MapPhase,
    PodOptions,
    SlurmExecutor,
    Status,
    Task,
)
from arraynode.executors import BackendExecutor
from arraynode.functions import task as task_module
from arraynode.storage.records.archive import Archive
from copilot import storage
from tests.waiting import is_gone, until

Detached = runpy.run_path(str(Path(__file__).parents[3] / "docs/examples/detached.py"))["Detached"]
EXECUTORS = {
    "local": lambda: LocalExecutor(processes=3),
    "own": lambda: BackendExecutor(Detached("jobs")),
    "slurm": lambda: SlurmExecutor(poll_seconds=0.2),
}
ON_SLURM = pytest.mark.slurm


@pytest.fixture
def start(tmp_path, monkeypatch, request):
    """Starts a map of a function over `x`, or over other items, on the executor of that name."""
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:

        def start(where, task, items, **fields):
            fields = {"name": "m", "output_prefix": str(tmp_path / "out")} | fields
            if where == "pods":
                cluster = request.getfixturevalue("cluster")
                executor = KubernetesExecutor(
                    namespace=cluster.namespace, storage_secret=cluster.storage_secret
                )
                pod = fields.get("pod", PodOptions())
                pod = evolve(
                    pod, image=pod.image or cluster.copilot_image, copilot_image=cluster.copilot_image
                )
                fields |= {"output_prefix": f"{cluster.prefix}/{fields['name']}", "pod": pod}
            else:
                if where == "slurm":
                    request.getfixturevalue("slurm")
                executor = EXECUTORS[where]()
            host = stack.enter_context(Host(stack.enter_context(executor)))
            task = task if isinstance(task, Task) else Task.from_function(task)
            items = {"x": items} if isinstance(items, list | range) else items
            return host.submit(ArraySpec(task=task, items=items, **fields))

        yield start


def results_of(run):
    assert (status := run.wait(120)).phase is MapPhase.SUCCEEDED, (status.reason, list(run.results()))
    return [each.outputs["result"] for each in run.results()]


def log_of(run, index, stream):
    with Archive(run.spec.output_prefix) as archive:
        return b"".join(archive.log(index, 0, stream)).decode()


def check_each_ending(start, where, batch):
    def f(calls, x: str) -> list[int]:
        calls.append(x)
        print(x)
        if x == "prints":
            ctypes.CDLL(None).puts(b"from C")
            subprocess.run("echo from a child >&2", shell=True)
        elif x == "raises":
            raise KeyError(x)
        elif x == "hangs":
            time.sleep(600)
        elif x == "exits":
            os._exit(3)
        elif x == "quits":
            sys.exit()
        return [len(calls), int(os.environ["ARRAYNODE_INDEX"]), int(os.environ["ARRAYNODE_ATTEMPT"])]

    items = ["a", "prints", "raises", "b", "exits", "quits", "c", "hangs"]
    policy = {"parallelism": 1, "keep_going": True, "timeout_seconds": 1.5, "batch": batch}
    run = start(where, Task.from_function(f, setup=list), items, **policy)
    causes = {items[each.index]: each.cause for each in run.wait(120).subtasks() if each.cause}
    assert causes == {
        "raises": "raised KeyError",
        "exits": "exit code 3",
        "quits": "the function ended its process",
        "hangs": "timed out",
    }
    results = list(run.results())
    assert [each.outputs["result"] for each in results if each.outputs] == [
        [1, 0, 0],
        [2, 1, 0],
        [4, 3, 0],
        [1, 6, 0],
    ]
    assert [log_of(run, index, "stdout") for index in (1, 3, 7)] == ["prints\nfrom C\n", "b\n", "hangs\n"]
    assert [log_of(run, index, "stderr") for index in (1, 3)] == ["from a child\n", ""]
    assert "KeyError: 'raises'" in results[2].error
    assert "Traceback" in log_of(run, 2, "stderr")


@pytest.mark.parametrize(
    ("where", "batch"), [("local", 1), ("own", 8), pytest.param("slurm", "auto", marks=ON_SLURM)]
)
def test_a_resident_serves_until_a_call_ends_it_and_each_attempt_has_its_own_logs(start, where, batch):
    check_each_ending(start, where, batch)


def test_the_same_in_a_pod(cluster, start):
    check_each_ending(start, "pods", 8)


@pytest.mark.parametrize(
    ("where", "batch"),
    [("local", 1), ("local", 2), ("own", 1), ("own", "auto"), pytest.param("slurm", 2, marks=ON_SLURM)],
)
def test_a_map_is_done_only_once_its_residents_have_exited_as_scripts_do(start, where, batch):
    def setup():
        atexit.register(lambda: [time.sleep(1), Path(f"{os.getpid()}.bye").touch()])
        return open(f"{os.getpid()}.log", "w")

    def f(file, x: int) -> int:
        file.write(str(x))
        return os.getpid()

    pids = set(results_of(start(where, Task.from_function(f, setup), [1, 2], batch=batch, parallelism=2)))
    assert {int(each.stem) for each in Path().glob("*.bye")} == pids
    assert sorted("".join(each.read_text() for each in Path().glob("*.log"))) == ["1", "2"]
    if where != "slurm":  # The test Slurm numbers its processes apart from this machine's.
        assert all(map(is_gone, pids))


def test_a_local_map_has_one_resident_for_each_slot(start, monkeypatch):
    def f(x: int) -> list[str]:
        time.sleep(x % 7 / 500)
        return [str(os.getpid()), os.environ["GPU"]]

    monkeypatch.setitem(EXECUTORS, "local", lambda: LocalExecutor(processes=8, env={"GPU": "gpu{{slot}}"}))
    residents = set(map(tuple, results_of(start("local", f, range(300), parallelism=3))))
    assert sorted(slot for _, slot in residents) == ["gpu0", "gpu1", "gpu2"]


def test_a_timeout_does_not_count_the_setup(start):
    def f(_, x: int) -> int:
        return x

    task = Task.from_function(f, setup=lambda: time.sleep(1.5))
    assert results_of(start("local", task, [1], timeout_seconds=1)) == [1]


def test_a_resident_that_died_while_idle_costs_nothing(start):
    def f(x: int) -> int:
        return os.getpid()

    def rows():
        yield {"x": 0}
        os.kill(pid := until(lambda: seen)[0], signal.SIGKILL)
        until(lambda: is_gone(pid))
        yield {"x": 1}

    seen = []
    run = start("local", f, rows(), parallelism=1, system_retries=0)
    seen.append(next(run.follow()).outputs["result"])
    assert len(set(results_of(run))) == 2


@pytest.mark.parametrize("ending", ["abort", "kill"])
@pytest.mark.parametrize(
    ("where", "policy"), [("local", {"parallelism": 2}), ("own", {"slots": 2, "parallelism": 1})]
)
def test_neither_a_busy_nor_an_idle_resident_outlives_its_worker(start, where, policy, ending):
    def f(x: int) -> None:
        Path(f"{os.getpid()}.pid").touch()
        while x or len(list(Path().glob("*.pid"))) < 2:
            time.sleep(0.02)

    run = start(where, f, [0, 1], system_retries=0, **policy)
    next(run.follow())
    residents = [psutil.Process(int(each.stem)) for each in Path().glob("*.pid")]
    if ending == "abort":
        run.abort()
    else:
        for worker in {each.parent() for each in residents}:
            worker.kill()
    assert until(lambda: all(map(is_gone, residents)), 30)
    assert len(residents) == 2


def test_a_function_that_cannot_be_loaded_fails_the_map_at_once(start):
    class Unloadable:
        def __reduce__(self):
            return __import__, ("no_such_module",)

    needed = Unloadable()

    def f(x: int) -> bool:
        return bool(needed)

    reason = start("local", f, range(50), keep_going=True, retries=5).wait(60).reason
    assert "the function cannot be loaded: ModuleNotFoundError: No module named 'no_such_module'" in reason


def test_another_python_fails_the_map_at_once(start, monkeypatch):
    def f(x: int) -> None: ...

    monkeypatch.setattr(task_module, "_MAIN", task_module._MAIN.replace("{version}", "(3, 4)"))
    reason = start("own", f, range(50), keep_going=True, batch="auto", parallelism=1).wait(60).reason
    assert "it was packed by Python 3.4, and its jobs have Python 3." in reason


def test_a_bare_node_runs_a_function(tmp_path):
    def f(x: int) -> None:
        print(x * 2)

    spec = ArraySpec(name="m", task=Task.from_function(f), items={"x": [4]}, output_prefix=str(tmp_path))
    with LocalExecutor() as executor:
        node, status = ArrayNode(spec, executor=executor), Status.initial(spec)
        while not (status := node.reconcile(status).status).done:
            time.sleep(0.01)
    assert [each.outputs for each in node.results(status)] == [{"stdout": "8\n"}]


def check_shared_files(start, where, prefix):
    def setup():
        code = (
            "import sys, arraynode.functions.worker.unpacking as it\nfor _ in sys.stdin: print(it.__file__)"
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        return subprocess.Popen([sys.executable, "-u", "-c", code], **pipes), {}

    def f(state, shared: list[Path]) -> Path:
        child, seen = state
        child.stdin.write(b"\n")
        if b"program.pyz" not in (found := child.stdout.readline()):
            raise ImportError(found)
        for path in shared:
            seen.setdefault(path, path.stat().st_mtime_ns)
        kept = [path.name for path in seen if path.exists() and path.stat().st_mtime_ns == seen[path]]
        (report := Path(os.environ["ARRAYNODE_CHECKPOINT"], "report")).write_text("".join(kept))
        report.chmod(0o600)
        return report

    for name in "abc":
        storage.write_bytes(f"{prefix}/.function/blobs/{name}", b"")
    rows = ({"shared": [f"{prefix}/.function/blobs/{name}" for name in names]} for names in ("ab", "bc", "c"))
    run = start(where, Task.from_function(f, setup), rows, output_prefix=prefix, batch="auto", parallelism=1)
    assert [storage.read_bytes(url) for url in results_of(run)] == [b"ab", b"bc", b"c"]


def test_a_slot_keeps_the_files_that_consecutive_attempts_name_and_the_children_of_setup(start, tmp_path):
    check_shared_files(start, "local", f"memory://{tmp_path.name}")


def test_a_pod_keeps_them_too(cluster, start):
    check_shared_files(start, "pods", f"{cluster.prefix}/m")


def check_memory(start, where, **policy):
    def f(x: str) -> int:
        if x == "itself":
            return len(b"x" * (150 << 20)) >> 20
        if subprocess.run([sys.executable, "-c", "b'x' * (150 << 20)"]).returncode and x == "exits":
            os._exit(137)
        return int(os.environ["ARRAYNODE_ATTEMPT"])

    pod = PodOptions(resources={"memory": "128Mi"}, max_memory="256Mi")
    run = start(where, f, ["itself", "exits", "child"], pod=pod, system_retries=0, **policy)
    assert results_of(run) == [150, 1, 1]


@ON_SLURM
def test_an_item_that_runs_out_of_memory_gets_more(start):
    check_memory(start, "slurm")


def test_so_does_one_in_a_pod(cluster, start):
    check_memory(start, "pods")


def test_a_pods_slots_have_variables_and_checkpoints_and_the_pod_waits_for_exit_handlers(cluster, start):
    def setup():
        url = f"{prefix}/{os.environ['GPU']}"
        atexit.register(lambda: [time.sleep(1), subprocess.run([sys.executable, "-c", upload, url])])
        return os.environ["GPU"]

    def f(gpu, x: int) -> str:
        with open(Path(os.environ["ARRAYNODE_CHECKPOINT"], "tries"), "a+") as file:
            file.write("!")
            if file.tell() <= x:
                raise InterruptedError
        return gpu

    prefix, upload = f"{cluster.prefix}/left", "import s3fs, sys; s3fs.S3FileSystem().pipe(sys.argv[1], b'')"
    template = {"spec": {"containers": [{"name": "task", "securityContext": {"runAsUser": 1234}}]}}
    pod = PodOptions(env={"GPU": "gpu{{slot}}"}, secrets=[cluster.storage_secret], template=template)
    run = start("pods", Task.from_function(f, setup), [0, 1], pod=pod, slots=2, parallelism=1, retries=1)
    assert set(results_of(run)) <= set(storage.names_in(prefix)) <= {"gpu0", "gpu1"}


def test_an_image_with_no_python_fails_the_map_at_once(cluster, start):
    def f(x: int) -> None: ...

    run = start("pods", f, [1], pod=PodOptions(image=cluster.busybox_image), retries=5)
    assert "the task's image has no python3" in run.wait(120).reason
