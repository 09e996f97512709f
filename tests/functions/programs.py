"""Runs small programs, each of which compares `arraynode.map` with a plain loop.

A program is the text of a script, with its other files before it. A line such as `--- helper.py` begins a
file, and `---` begins the script. A table of programs shares one interpreter, which forks for each of them.
"""

import os
import pickle
import runpy
import shutil
import subprocess
import sys
import tempfile
import traceback
import warnings
from contextlib import closing, contextmanager
from pathlib import Path

import arraynode
from arraynode.functions.packing.buffers import files_of
from arraynode.functions.packing.packer import Packer

_SERVER = """
import runpy, sys, numpy.random, arraynode.functions.mapping
runpy.run_path(sys.argv[1])["serve"]()
"""
_WORKER_ELSEWHERE = """
import pickle, sys
from arraynode.functions.worker.unpacking import Unpacker
package, items = pickle.load(sys.stdin.buffer)
worker = Unpacker(package, ".")
sys.stdout.buffer.write(worker.dump_result([worker.function(worker.load(each).value) for each in items]))
"""


@contextmanager
def interpreter():
    """Gives a function that runs a program in a folder, and asserts that it succeeds."""
    command = [sys.executable, "-P", "-c", _SERVER, __file__]
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
    ) as server:

        def run(program, folder):
            for section in f"\n{program}".split("\n---")[1:] or [f"\n{program}"]:
                name, _, text = section.partition("\n")
                file = folder / "project" / (name.strip() or "script.py")
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text + "\n")
            print(folder, file=server.stdin, flush=True)
            assert server.stdout.readline() == "0\n", (folder / "output").read_text()

        yield run


def serve():
    for line in sys.stdin:
        if child := os.fork():
            print(os.waitpid(child, 0)[1], flush=True)
            continue
        try:
            _run_script(Path(line.strip()))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


def _run_script(folder):
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.chdir(folder / "project")
    sys.path.insert(0, os.getcwd())
    warnings.simplefilter("error", RuntimeWarning)
    tools = {"arraynode": arraynode, "same": same, "same_anywhere": same_anywhere, "refused": refused}
    runpy.run_path(os.path.abspath("script.py"), tools, "__main__")


def same(function, items=(1, 2), **options):
    """The map comes first, since a loop may change what the function uses."""
    mapped = arraynode.map(function, items, **{"parallelism": 1} | options)
    looped = [function(item) for item in items]
    assert mapped == looped, f"\nmap:  {mapped}\nloop: {looped}"


def same_anywhere(function, items=(1, 2)):
    """Also tries a worker that has none of the caller's files."""
    project = os.getcwd()
    with closing(Packer(is_local=False, shares_disk=False)) as packer, tempfile.TemporaryDirectory() as away:
        package, files = packer.package(function, None)
        packed = [packer.dump_item(item) for item in items]
        for file in [*files, *(file for item in packed for file in files_of(item))]:
            shutil.copy(file.path, Path(away, file))
        os.rename(project, f"{project}.hidden")
        command = [sys.executable, "-W", "error::RuntimeWarning", "-c", _WORKER_ELSEWHERE]
        answer = subprocess.check_output(command, input=pickle.dumps((package, packed)), cwd=away)
        os.rename(f"{project}.hidden", project)
    mapped = arraynode.map(function, items, parallelism=1)
    elsewhere, looped = pickle.loads(answer), [function(item) for item in items]
    assert mapped == elsewhere == looped, f"\nmap:  {mapped}\naway: {elsewhere}\nloop: {looped}"


def refused(name, function, items=(1,)):
    """The map must raise an error that names what cannot travel."""
    try:
        message = f"no error, but {arraynode.map(function, items, parallelism=1)}"
    except (pickle.PickleError, RuntimeWarning) as error:
        message = str(error)
    assert name in message, message
