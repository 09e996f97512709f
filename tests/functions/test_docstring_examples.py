"""`map` must give what a plain loop gives, on code that others wrote."""

import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest

from tests.functions.docstring_script import script

RUN = """
def run(name):
    return EXAMPLES[name]()
"""
SAVE = """
import arraynode, json, pathlib
pathlib.Path("results.json").write_text(json.dumps([dict(zip(EXAMPLES, each)) for each in ({results})]))
"""
FORWARDS = "[run(name) for name in EXAMPLES],"
BACKWARDS = "[run(name) for name in reversed(EXAMPLES)][::-1],"
REACHED_BY_THE_FUNCTION = "arraynode.map(run, list(EXAMPLES), parallelism=1, progress=False),"
GIVEN_AS_ITEMS = "arraynode.map(lambda each: each(), EXAMPLES.values(), parallelism=2, progress=False),"


def in_a_script(examples, save, folder, env):
    (folder / "script.py").write_text(examples + save)
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, cwd=folder, env=env, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def in_a_module(examples, save, folder, env):
    (folder / "examples.py").write_text(examples)
    in_a_script("from examples import EXAMPLES, run", save, folder, env)


def in_a_notebook(examples, save, folder, env):
    from jupyter_client import KernelManager
    from jupyter_client.kernelspec import KernelSpecManager

    # With no folders of kernels, the one that starts is this interpreter's.
    manager = KernelManager(
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
        ip="127.0.0.1",
        connection_file=str(folder / "kernel.json"),
    )
    manager.start_kernel(cwd=folder, env=env | {"IPYTHONDIR": str(folder)})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready()
        for cell in (examples, save):
            reply = client.execute_interactive(cell, allow_stdin=False)["content"]
            assert reply["status"] == "ok", reply
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


# The `short-set` group of dependencies has no kernel.
PLACES = [in_a_script, in_a_module, *([in_a_notebook] if importlib.util.find_spec("ipykernel") else [])]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    examples = script() + RUN

    def run(place, results):
        folder = tmp_path_factory.mktemp("examples")
        env = os.environ | {"PYTHONHASHSEED": "0", "TMPDIR": str(folder)}
        place(examples, SAVE.format(results=results), folder, env)
        text = re.sub(r"0x[0-9a-f]{8,}", "ADDRESS", (folder / "results.json").read_text())
        # The classes that the examples define show the name of their module.
        return json.loads(re.sub(r"\bexamples\.(?=example_)", "__main__.", text))

    return run


@pytest.fixture(scope="module")
def expected(run):
    """The results of the examples that do not depend on the time, the process or the order."""
    [forwards], [backwards] = run(in_a_script, FORWARDS), run(in_a_script, BACKWARDS)
    steady = {name: shown for name, shown in forwards.items() if backwards[name] == shown}
    assert len(steady) > 600
    return steady


@pytest.mark.parametrize("place", PLACES)
def test_the_examples_equal_a_plain_loop(run, expected, place):
    differences = [
        {name: (mapped[name], shown) for name, shown in expected.items() if mapped[name] != shown}
        for mapped in run(place, REACHED_BY_THE_FUNCTION + GIVEN_AS_ITEMS)
    ]
    assert differences == [{}, {}]
