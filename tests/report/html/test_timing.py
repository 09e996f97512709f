import pytest
from hypothesis import given
from hypothesis import strategies as st

from arraynode.report.html.charts import spread, timeline
from arraynode.report.html.timing import Timing
from copilot.formats.records import Span


def timing_of(spans):
    timing = Timing()
    for item, (start, seconds) in enumerate(spans):
        timing.add(item, 0, Span(1.7e9 + start, seconds), succeeded=item % 3 > 0)
    return timing


@given(st.lists(st.tuples(st.floats(0, 1e6), st.floats(0, 1e5)), min_size=1, max_size=30))
def test_the_timeline_accounts_for_every_attempt_and_every_second(spans):
    timing = timing_of(spans)
    slices = timing.slices()
    assert len(slices) <= 122
    assert sum(each.succeeded + each.failed for each in slices) == len(spans)
    busy = sum(each.running for each in slices) * timing.slice_seconds
    assert busy == pytest.approx(sum(seconds for _, seconds in spans), abs=1e-3)
    assert all(chart.findall(".//rect") for chart in (timeline(timing, 1)[0], spread(timing, 1)))


def test_overlapping_attempts_add_up():
    timing = timing_of([(0, 100), (50, 50)])
    assert [each.running for each in timing.slices()] == [1] * 50 + [2] * 50 + [0]


def test_quantiles_and_the_slowest():
    timing = timing_of((0, seconds) for seconds in range(1, 1001))
    assert [timing.quantile(0.5), timing.quantile(0.99)] == pytest.approx([500, 990], rel=0.012)
    assert [timed.item for timed in timing.slowest()] == list(range(999, 989, -1))
