"""The helper processes run on `sys.executable`. When that keeps dying, the user hears its own words."""

import sys

import pytest

import arraynode


@pytest.fixture
def broken_python(tmp_path, monkeypatch):
    """It fails until it has been started as often as the file `failures` says."""
    python = tmp_path / "python"
    (tmp_path / "failures").write_text("1000")
    python.write_text(f"""#!/bin/sh
echo >> {tmp_path}/starts
[ $(wc -l < {tmp_path}/starts) -gt $(cat {tmp_path}/failures) ] && exec {sys.executable} "$@"
echo "libpython: cannot open shared object file" >&2
exit 127
""")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))


def test_a_local_worker_that_keeps_dying_fails_the_map_with_its_stderr(cli, broken_python):
    said = cli("run --dir run --range 5 -j 2", "echo", "{{item}}", code=1).stderr
    assert "the process that starts tasks keeps ending" in said
    assert "libpython: cannot open shared object file" in said
    assert "at once" not in said


def test_a_local_worker_that_dies_twice_costs_no_attempt(cli, broken_python, tmp_path):
    (tmp_path / "failures").write_text("2")
    done = cli("run --dir run --range 3 -j 2 --system-retries 0", "echo", "{{item}}")
    assert done.stdout == "0\n1\n2\n"
    assert "at once" not in done.stderr


def test_a_worker_that_keeps_dying_fails_the_map_with_its_stderr(broken_python):
    with pytest.raises(ChildProcessError, match=r"exit code 127 as it started\nlibpython: cannot open"):
        arraynode.map(abs, range(5), progress=False)
