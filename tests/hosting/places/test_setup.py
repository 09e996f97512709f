import signal
import subprocess
import sys

# Forks the real command again and again, killing it at a later change to the disk each time. After each kill
# the same run is repeated. Forks spare the imports, which are most of what a short run costs.
KILLER = """
import gc, itertools, os, psutil, signal, sys
from arraynode.cli import driving, main

def count(event, arguments):
    global left
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.mkdir", "os.rename", "sqlite3.connect", "sqlite3.connect/handle"):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), signal.SIGKILL)
    if event == "subprocess.Popen":
        os._exit(0)

def run(step, *, kill):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    sys.argv[1:] = f"run --range 2 --dir run{step} --output-prefix out{step} -- echo".split() + ["{{item}}"]
    if kill:
        sys.addaudithook(count)
    try:
        main()
    except SystemExit as end:
        os._exit(end.code)

sys.dont_write_bytecode = True
gc.freeze()
for left in itertools.count(1):
    print(first := run(left, kill=True), flush=True)
    print(run(left, kill=False), flush=True)
    if first != -signal.SIGKILL:
        break
"""


def test_a_kill_at_any_step_of_set_up_leaves_a_folder_that_the_same_run_accepts(tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLER], cwd=tmp_path, capture_output=True, text=True)
    lines = done.stdout.split()
    kills = lines.count(str(-signal.SIGKILL))
    repeated = ["0", "1", "0"]  # both items' stdout, and the exit code
    assert lines == [str(-signal.SIGKILL), *repeated] * kills + ["0", *repeated], done.stderr
    assert kills > 10
