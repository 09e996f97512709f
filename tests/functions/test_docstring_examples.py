"""`map` must give what a plain loop gives, on code that others wrote."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.functions.docstring_script import script

RUNS = """
import json, sys

def run(name):
    return EXAMPLES[name]()

names = list(EXAMPLES)
if sys.argv[1] == "loop":
    results = [run(name) for name in names]
elif sys.argv[1] == "loop backwards":
    results = [run(name) for name in reversed(names)][::-1]
else:
    import arraynode
    if sys.argv[1] == "reached by the function":
        results = arraynode.map(run, names, parallelism=2, progress=False)
    else:
        results = arraynode.map(lambda example: example(), EXAMPLES.values(), parallelism=2, progress=False)
with open("results.json", "w") as file:
    json.dump(dict(zip(names, results)), file)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    source = script() + RUNS

    def run(way):
        folder = tmp_path_factory.mktemp("examples")
        (folder / "script.py").write_text(source)
        env = os.environ | {"PYTHONHASHSEED": "0", "TMPDIR": str(folder)}
        options = {
            "cwd": folder,
            "env": env,
            "stdin": subprocess.DEVNULL,
            "capture_output": True,
            "text": True,
        }
        done = subprocess.run([sys.executable, "script.py", way], **options)
        assert done.returncode == 0, done.stderr
        return json.loads(re.sub(r"0x[0-9a-f]{8,}", "ADDRESS", (folder / "results.json").read_text()))

    return run


@pytest.fixture(scope="module")
def expected(run):
    """The results of the examples that do not depend on the time, the process or the order."""
    forwards, backwards = run("loop"), run("loop backwards")
    steady = {name: shown for name, shown in forwards.items() if backwards[name] == shown}
    assert len(steady) > 600
    return steady


@pytest.mark.parametrize("way", ["reached by the function", "given as items"])
def test_the_examples_equal_a_plain_loop(run, expected, way):
    mapped = run(way)
    assert {name: (mapped[name], shown) for name, shown in expected.items() if mapped[name] != shown} == {}
