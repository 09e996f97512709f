import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

RESUMED = """
import arraynode, dataclasses, enum, os, re, time

class Kind(enum.Enum):
    WORD = 1

@dataclasses.dataclass
class Found:
    n: int
    kind: Kind = Kind.WORD

WORDS = {"a", "b", "c", "d", "e"}

def find(n):
    print("ran", n)
    if n == 2 and "HANG" in os.environ:
        os.system("sleep 600 & echo started")
        re.match("(a*)*b", "a" * 99)
    return Found(n + len(WORDS), Kind.WORD)

print(arraynode.map(find, range(4), parallelism=1, dir="kept") == [Found(n + 5) for n in range(4)])
"""


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_workers_die_with_their_caller_and_a_second_call_resumes(tmp_path, ending):
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    (tmp_path / "script.py").write_text(prelude + RESUMED)
    options = {"cwd": tmp_path, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    env = os.environ | {"HANG": "1", "PYTHONHASHSEED": "1"}
    with subprocess.Popen([sys.executable, "script.py"], env=env, **options) as caller:
        assert "started\n" in caller.stdout

        group = os.getpgid(psutil.Process(caller.pid).children()[0].pid)
        family = [each for each in psutil.process_iter() if is_in_group(each, group)]
        time.sleep(0.3)
        caller.send_signal(ending)
        assert ("KeyboardInterrupt" in caller.stderr.read()) == (ending == signal.SIGINT)
    assert len(family) >= 3
    while any(map(is_alive, family)):
        time.sleep(0.01)

    again = subprocess.run(
        [sys.executable, "-c", RESUMED], env=os.environ | {"PYTHONHASHSEED": "2"}, **options
    )
    assert (again.stdout, again.stderr) == ("ran 2\nran 3\nTrue\n", "")


def is_in_group(process, group):
    with suppress(ProcessLookupError):
        return os.getpgid(process.pid) == group
    return False


def test_workers_have_the_callers_path_and_leave_nothing(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/mine.py").write_text("def twice(x): return 2 * x")
    code = "import sys; sys.path.append('lib'); import arraynode, mine; print(arraynode.map(mine.twice, [4]))"
    env = os.environ | {"TMPDIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env) == b"[8]\n"
    assert os.listdir(tmp_path) == ["lib"]


def test_a_script_may_end_with_an_imap_open():
    code = "import arraynode, itertools\ndef f(x): return x\n"
    code += "results = arraynode.imap(f, itertools.count(), parallelism=1); print(next(results))"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "0\n", "")


def test_a_call_that_reads_the_terminal_fails():
    code = "import arraynode; arraynode.map(lambda _: open('/dev/tty').read(), [0], progress=False)"
    in_terminal = f"import pty, sys; pty.spawn([sys.executable, '-c', {code!r}])"
    shown = subprocess.check_output([sys.executable, "-c", in_terminal], stdin=subprocess.DEVNULL)
    assert b"Input/output error" in shown


def test_a_child_of_the_consumer_leaves_an_open_imap_alone():
    code = (
        "import arraynode, os, sys\n"
        "results = arraynode.imap(abs, range(-50, 0))\n"
        "next(results)\n"
        "os.waitpid(os.fork() or sys.exit(), 0)\n"
        "print(sum(results))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], timeout=60) == b"1225\n"
