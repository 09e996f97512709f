from hypothesis import given
from hypothesis import strategies as st

from copilot.formats.attempts import Attempts

PAIRS = st.sets(st.tuples(st.integers(0, 12), st.integers(0, 2)))


def in_order(pairs):
    return sorted(pairs, key=lambda pair: (-pair[1], pair[0]))


@given(PAIRS, PAIRS, st.integers(-1, 40))
def test_it_is_a_set_with_later_tries_first(one, other, count):
    a, b = Attempts.of(one), Attempts.of(other)
    assert (list(a), len(a), bool(a)) == (in_order(one), len(one), bool(one))
    assert (a | b, a & b, a - b) == tuple(map(Attempts.of, (one | other, one & other, one - other)))
    assert Attempts.union([a, b]) == a | b
    assert list(a.first(count)) == in_order(one)[: max(count, 0)]
    assert {each for each in other if each in a} == one & other
    assert Attempts.of_runs(a.runs()) == a


def test_ten_million_attempts_are_one_run():
    every = Attempts.of_runs([(0, 10**7, 0)])
    assert (every - Attempts.of([(5, 0)])).runs() == [(0, 5, 0), (6, 10**7, 0)]
