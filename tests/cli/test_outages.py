"""Storage that fails now and then, under a run of local processes."""

import subprocess
import sys

# Runs the real command. Some reads of a log fail, also in the middle of one, and so does
# the first write of the item table and of the results.
FLAKY = """
import itertools, sys
from arraynode.cli import main
from arraynode.storage.results import following
from copilot import storage
from copilot.storage import remote

reads, writes = itertools.count(), {"items.json", "results.jsonl"}
readinto, put = remote.RemoteStream.readinto, storage.put

def flaky_readinto(stream, buffer):
    if stream._url.endswith(".log") and next(reads) in (0, 2, 5, 7, 9, 12, 16, 20):
        raise storage.StorageUnavailable("storage is out of reach")
    return readinto(stream, buffer)

def flaky_put(path, url, **options):
    if (name := url.rpartition("/")[2]) in writes:
        writes.remove(name)
        raise storage.StorageUnavailable("storage is out of reach")
    put(path, url, **options)

remote.RemoteStream.readinto, storage.put, following._RETRY_SECONDS = flaky_readinto, flaky_put, 0.01
main()
"""


def test_storage_that_is_out_of_reach_neither_ends_a_run_nor_repeats_its_stdout(tmp_path):
    run = ["run", "--range", "3", "--output-prefix", "memory://bucket/run", "--", "seq", "{{item}}", "250000"]
    done = subprocess.run([sys.executable, "-c", FLAKY, *run], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "waiting: storage is out of reach" in done.stderr
    expected = "".join(f"{number}\n" for first in range(3) for number in range(first, 250001))
    assert (len(done.stdout), done.stdout == expected) == (len(expected), True)
