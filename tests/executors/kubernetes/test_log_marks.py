import pytest

from arraynode.executors.kubernetes.log_marks import between_marks

TEXT = b"arraynode: the log of other ends\n" + b"x" * 100
LOG = b"arraynode: the log of p begins\n" + TEXT + b"arraynode: the log of p ends\n" + b" " * 50


@pytest.mark.parametrize("size", [1, 2, 7, 29, 30, 31, 64, 1000])
def test_the_marks_are_found_wherever_the_chunks_end(size):
    chunks = [LOG[start : start + size] for start in range(0, len(LOG), size)]
    assert b"".join(between_marks(chunks, "p", must_be_whole=True)) == TEXT
