"""`arraynode results` beside a Python that only parses and prints the same lines."""

import filecmp
import resource
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.benchmarks.commands import ARRAYNODE
from tests.benchmarks.harness import Pair

ITEMS = 100_000
PEER = """
import json, sys
with open(sys.argv[1]) as lines, open(1, "w") as out:
    out.writelines(json.dumps(json.loads(line)) + "\\n" for line in lines)
"""


def children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def pair_over(folder, scratch):
    gathered, printed = folder / "data" / "results.jsonl", scratch / "printed"

    def cpu_seconds_of(*command):
        before = children_cpu_seconds()
        with printed.open("wb") as out:
            subprocess.run(command, stdout=out, check=True)
        assert filecmp.cmp(printed, gathered, shallow=False)
        return children_cpu_seconds() - before

    return Pair(
        work=f"CPU time to print the results of {ITEMS:,} runs of echo",
        peer_name="json",
        ours=lambda: cpu_seconds_of(ARRAYNODE, "results", folder),
        peer=lambda: cpu_seconds_of(sys.executable, "-c", PEER, gathered),
        target_ratio=3,
    )


@contextmanager
def printing_results():
    with tempfile.TemporaryDirectory() as scratch:
        run = [ARRAYNODE, "run", "--dir=run", f"--range={ITEMS}", "--", shutil.which("echo"), "{{item}}"]
        subprocess.run(run, cwd=scratch, check=True, capture_output=True)
        yield pair_over(Path(scratch, "run"), Path(scratch))
