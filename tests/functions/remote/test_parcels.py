"""A function's map on executors that run commands: an executor object, and pods."""

import gzip
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import pytest

import arraynode
from arraynode.executors.kubernetes.names import INDEX_LABEL
from arraynode.executors.local import LocalExecutor
from arraynode.functions.remote import parcels
from copilot import storage
from tests.cluster.http_faults import s3_refusal
from tests.waiting import is_gone, until


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def executor():
    with LocalExecutor(processes=2) as local:
        yield local


def test_results_prints_records_retries_and_timeouts(executor, capsys, caplog):
    def call(setups, item):
        with open("calls", "a") as file:
            file.write(f"{item}\n")
        if item == "talks":
            print("printed")
            logging.getLogger("theirs").warning("logged")
        elif item == "flaky" and Path("calls").read_text().count(item) == 1:
            raise ConnectionError
        elif item == "wrong":
            raise KeyError(item)
        elif item == "slow":
            time.sleep(60)
        elif item == "dies":
            os._exit(3)
        return setups, item

    items = ["talks", "flaky", "wrong", "slow", "dies", "last"]
    options = {"retries": 1, "retry_on": ConnectionError, "timeout": 0.5, "errors": "return", "batch": 3}
    results = arraynode.map(call, items, setup=lambda: 7, executor=executor, **options)
    assert [results[index] for index in (0, 1, 5)] == [(7, "talks"), (7, "flaky"), (7, "last")]
    assert list(map(type, results[2:5])) == [KeyError, TimeoutError, ChildProcessError]
    assert sorted(Path("calls").read_text().split()) == sorted([*items, "flaky"])
    assert capsys.readouterr().out == "printed\n"
    assert caplog.messages == ["logged"]
    assert os.listdir() == ["calls"]


def test_calls_of_one_job_share_a_setup_and_run_at_once(executor):
    def meeting():
        import threading

        return threading.Barrier(3)

    def call(barrier, _):
        return barrier.wait(30)

    assert sorted(arraynode.map(call, "abc", setup=meeting, concurrency=3, executor=executor)) == [0, 1, 2]


def test_a_job_that_is_killed_keeps_its_answers(executor):
    def call(item):
        with open("calls", "a") as file:
            file.write(item)
        if Path("calls").read_text() == "ab":
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(60)
        return item

    assert arraynode.map(call, "abc", parallelism=1, retries=1, executor=executor) == ["a", "b", "c"]
    assert sorted(Path("calls").read_text()) == ["a", "b", "b", "c"]


@pytest.mark.parametrize("ending", ["failure", "close", "interrupt"])
def test_an_early_end_leaves_nothing(executor, ending):
    caller = os.getpid()

    def call(item):
        if item:
            Path(f"new-{item}").write_text(str(os.getpid()))
            os.rename(f"new-{item}", f"pid-{item}")
            time.sleep(60)
        while not os.path.exists("pid-1"):
            time.sleep(0.01)
        if ending == "interrupt":
            os.kill(caller, signal.SIGINT)
            time.sleep(60)
        return 1 / (ending == "close")

    options = {"executor": executor, "batch": 1, "parallelism": 2}
    if ending == "close":
        with closing(arraynode.imap(call, count(), **options)) as results:
            assert next(results) == 1
    else:
        with pytest.raises(ZeroDivisionError if ending == "failure" else KeyboardInterrupt):
            arraynode.map(call, range(2), **options)
    until(lambda: is_gone(int(Path("pid-1").read_text())), 10)
    assert not os.path.exists(".arraynode")


def test_a_storage_outage_is_waited_out(executor, monkeypatch):
    def failing_once(real, name):
        def call(url, *rest):
            if name in str(url) and name not in failed:
                failed.add(name)
                raise storage.StorageUnavailable("down")
            return real(url, *rest)

        return call

    failed = set()
    monkeypatch.setattr(parcels, "_OUTAGE_SECONDS", 0.1)
    monkeypatch.setattr(storage, "write_bytes", failing_once(storage.write_bytes, "/parcels/"))
    monkeypatch.setattr(storage, "read_bytes", failing_once(storage.read_bytes, "/outputs/result"))
    assert arraynode.map(abs, [-1, -2], batch=2, executor=executor) == [1, 2]
    assert len(failed) == 2


def test_a_setup_that_raises_is_raised_at_once(executor):
    with pytest.raises(ZeroDivisionError, match="could not be set up"):
        arraynode.map(max, [1], setup=lambda: 1 / 0, executor=executor, errors="return", retries=5)
    assert not os.listdir()


def test_quick_calls_share_parcels_and_slow_ones_after_them_are_spread(executor):
    def call(x):
        time.sleep(0.6 * (x >= 20_000))
        return os.getpid() if x >= 20_000 else x

    made, real = [], parcels.RemoteCalls._make_parcel
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parcels.RemoteCalls, "_make_parcel", lambda *each: made.append(1) or real(*each))
        results = arraynode.map(call, range(20_006), executor=executor, parallelism=2)
    assert (results[:20_000], len(set(results[20_000:]))) == ([*range(20_000)], 2)
    assert len(made) < 500


def test_a_large_array_is_stored_once_and_what_setup_opened_is_closed(executor):
    numpy = pytest.importorskip("numpy")
    data = numpy.arange(500_000)

    def call(file, part, index):
        file.write(f"{index}\n")
        stored = {path.stat().st_ino for path in Path("prefix").glob("*/.function/*") if path.is_file()}
        return int(data[index] + part[index]), len(stored)

    def setup():
        return gzip.open("lines.gz", "wt")

    options = {"setup": setup, "output_prefix": "prefix", "parallelism": 1}
    results = arraynode.map(call, [data] * 4, range(4), executor=executor, **options)
    assert results == [(2 * index, 2) for index in range(4)]  # The other file has the settings.
    assert gzip.decompress(Path("lines.gz").read_bytes()) == b"0\n1\n2\n3\n"
    assert not os.listdir("prefix")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"image": "x"}, "output_prefix"),
        ({"image": "x", "output_prefix": "here"}, "output_prefix"),
        ({"image": "x", "output_prefix": 3}, "output_prefix"),
        ({"output_prefix": "s3://b/p"}, "image="),
        ({"imag": "x"}, "'imag'"),
        ({"image": "x", "memory": "lots"}, "memory"),
        ({"image": "x", "system_retries": "x"}, "system_retries"),
        ({"image": "x", "pod_template": 3}, "pod_template"),
        ({"gpus": [0]}, "gpus"),
        ({"executor": "k8s"}, "executor"),
        ({"executor": LocalExecutor}, "executor"),
        ({"executor": "local", "image": "x"}, "'image'"),
    ],
)
def test_a_bad_keyword_is_named(options, named, monkeypatch):
    monkeypatch.delenv("ARRAYNODE_COPILOT_IMAGE", raising=False)
    with pytest.raises((TypeError, ValueError), match=named):
        arraynode.map(abs, [1], **{"executor": "kubernetes", **options})
    assert not os.listdir()


HELPER = """\
import os, time, uuid

def setup():
    return uuid.uuid4().hex

def work(token, item):
    attempt = int(os.environ["ARRAYNODE_ATTEMPT"])
    if item % 3 == 1 and attempt == 0:
        print("waiting", flush=True)
        while not os.path.exists("/tmp/go"):
            time.sleep(0.05)
    return item * item, attempt, token
"""
SCRIPT = """\
import json, sys, arraynode, helper
size, options = json.loads(sys.argv[1])
call = lambda token, item: helper.work(token, item)
print(json.dumps(arraynode.map(call, range(size), setup=helper.setup, batch=3, **options)))
"""


@pytest.fixture
def on_pods(cluster):
    return {
        "executor": "kubernetes",
        "output_prefix": cluster.prefix,
        "namespace": cluster.namespace,
        "copilot_image": cluster.copilot_image,
        "storage_secret": cluster.storage_secret,
    }


@pytest.fixture
def start(on_pods, cli):
    """Starts the script."""
    Path("helper.py").write_text(HELPER)
    Path("script.py").write_text(SCRIPT)

    def started(size, **options):
        argv = [sys.executable, "script.py", json.dumps([size, on_pods | options])]
        cli.children.append(subprocess.Popen(argv, stdout=subprocess.PIPE))
        return cli.children[-1]

    return started


def kill_when_waiting(cluster, caller, count=1, other_than=()):
    """Returns the names of the pods, by their first item."""

    def look():
        assert caller.poll() is None
        pods = sorted(cluster.pods(), key=lambda pod: pod["metadata"]["labels"][INDEX_LABEL])
        names = [pod["metadata"]["name"] for pod in pods]
        with suppress(RuntimeError):
            is_all = len(names) == count and {*names}.isdisjoint(other_than)
            return is_all and all("waiting" in cluster.kubectl("logs", name) for name in names) and names

    names = until(look, 90, 0.5)
    caller.kill()
    caller.wait()
    return names


def let_go(cluster, pod):
    cluster.kubectl("exec", pod, "--", "touch", "/tmp/go")


def columns_of(caller):
    return zip(*json.loads(caller.communicate(timeout=90)[0].splitlines()[-1]), strict=True)


def test_a_killed_caller_and_a_deleted_pod(cluster, start):
    kept, deleted = kill_when_waiting(cluster, start(6, parallelism=2), count=2)
    caller = start(6, parallelism=2)
    cluster.kubectl("delete", "pod", deleted, "--wait=false")
    until(lambda: {pod["metadata"]["name"] for pod in cluster.pods()} - {kept, deleted}, 90, 0.3)
    let_go(cluster, kept)
    squares, attempts, setups = columns_of(caller)
    assert squares == (0, 1, 4, 9, 16, 25)
    assert attempts[:5] == (0, 0, 0, 0, 1)
    assert setups[0] == setups[1] == setups[2] != setups[3] != setups[4]
    assert not cluster.pods()
    assert not os.path.exists(".arraynode")


def test_a_caller_that_adopts_a_pod_waits_for_a_storage_login(cluster, start, s3_faults):
    (pod,) = kill_when_waiting(cluster, start(2))
    with s3_faults.rule(s3_refusal(400, "ExpiredToken")) as expired:
        caller = start(2)
        let_go(cluster, pod)
        until(lambda: expired.hits > 3 or caller.poll() is not None)
    assert next(columns_of(caller)) == (0, 1)


def test_the_pods_of_a_folder_are_aborted_replaced_or_adopted(cluster, start, cli):
    kill_when_waiting(cluster, start(2, dir="run"))
    assert "keep running" in cli("status run").stdout
    cli("abort run")
    assert not cluster.pods()
    assert cli.status()["phase"].lower() == "aborted"
    replaced = kill_when_waiting(cluster, start(4, dir="run", parallelism=1))
    Path("helper.py").write_text(HELPER.replace("0.05", "0.04"))
    (adopted,) = kill_when_waiting(cluster, start(3, dir="run"), other_than=replaced)
    caller = start(3, dir="run")
    let_go(cluster, adopted)
    squares, attempts, setups = columns_of(caller)
    assert (squares, attempts, len({*setups})) == ((0, 1, 4), (0, 0, 0), 1)
    assert not cluster.pods()


def test_what_a_pod_lacks_is_named_and_memory_is_doubled(cluster, on_pods):
    with pytest.raises(RuntimeError, match="no such bucket"):
        arraynode.map(abs, [1], **on_pods | {"output_prefix": "s3://no-such-bucket/run"})
    with pytest.raises(RuntimeError, match=r"cannot run on this executor: .* has no python3"):
        arraynode.map(abs, [1], image=cluster.busybox_image, **on_pods)
    with pytest.raises(pickle.UnpicklingError, match="No module named 'pytest'"):
        arraynode.map(lambda _: pytest.__name__, [1], **on_pods)

    def fill(size):
        return len(b"x" * size), os.environ["ARRAYNODE_ATTEMPT"]

    options = {"batch": 4, "memory": "128Mi", "max_memory": "256Mi", "errors": "return"}
    *results, error = arraynode.map(fill, [1, 150 << 20, 2, 900 << 20], **options, **on_pods)
    assert results[:2] == [(1, "0"), (150 << 20, "1")]
    assert results[2][0] == 2
    assert "out of memory" in str(error)
    assert not cluster.pods()
    assert not os.listdir()
