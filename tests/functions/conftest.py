from functools import partial

import pytest

from tests.functions.programs import interpreter


@pytest.fixture(scope="module")
def shared_interpreter():
    with interpreter() as run:
        yield run


@pytest.fixture
def run_program(shared_interpreter, tmp_path):
    """Runs a program of `programs.py`, and asserts that it succeeds."""
    return partial(shared_interpreter, folder=tmp_path)
