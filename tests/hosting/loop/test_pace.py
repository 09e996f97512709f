from arraynode.hosting.loop.pace import MAX_AHEAD, Pace


def test_long_tasks_get_no_queue_and_no_pause():
    pace = Pace(processes=4)
    pace.note(0.0, launched=4, ended=3)
    pace.note(10.0, launched=4, ended=0)
    assert (pace.window, pace.pause_seconds) == (4, 0)


def test_short_tasks_get_a_queue_that_outlasts_several_pauses():
    pace, per_second = Pace(processes=2), 1000
    for tenth in range(20):
        pace.note(tenth / 10, launched=pace.window, ended=min(pace.window, per_second // 10))
    assert pace.window > 3 * pace.pause_seconds * per_second > 0


def test_there_is_no_pause_once_the_queue_has_run_dry():
    pace = Pace(processes=2)
    pace.note(0.0, launched=500, ended=499)
    assert pace.pause_seconds == 0


def test_the_queue_is_bounded():
    pace = Pace(processes=2)
    pace.note(0.0, launched=10**6, ended=10**6)
    assert pace.window == 2 + MAX_AHEAD


def test_the_queue_holds_as_many_items_in_batches_as_without():
    pace = Pace(processes=2, batch=100)
    pace.note(0.0, launched=6, ended=300)
    assert pace.window == 2 + 3
