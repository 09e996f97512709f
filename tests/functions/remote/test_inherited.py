import pickle
from pathlib import Path

from arraynode.functions.remote.inherited import InheritedCalls, noted_keys
from copilot.formats.calls import Kind, Message, many

SAMPLE = Path(__file__).parents[2] / "samples/parcel-keys/v1"


def test_an_inherited_result_whose_sources_have_changed_is_dropped():
    inherited = InheritedCalls({0: {0: "'a'", 1: "'b'"}})
    answers = [Message(Kind.MADE_FROM, 0, 1, body=b"old"), Message(Kind.MADE_FROM, 1, 1), many(0, [1, 2])]
    inherited.take(0, answers, lambda made_from: made_from.body != b"old")
    assert [inherited.claim("'a'", 5, 0), inherited.claim("'b'", 6, 0)] == [True, True]
    kinds = {index: [each.kind for each in messages] for index, _, messages in inherited.settled()}
    assert kinds == {5: [], 6: [Kind.MADE_FROM, Kind.RETURNED]}


def test_the_calls_of_the_sample_answer_those_with_their_keys_and_no_others():
    inherited = InheritedCalls(noted_keys(SAMPLE))
    assert [inherited.claim(key, index, 0) for index, key in enumerate(["'a'", "'c'", "'b'"])] == [1, 0, 1]
    assert not list(inherited.settled())
    answers = [many(7, ["first"]), Message(Kind.RAISED, 8), Message(Kind.RETURNED, 9, body=b"N.")]
    inherited.take(3, [Message(Kind.MADE_FROM, 7, 3), *answers], lambda made_from: True)
    assert [inherited.claim("'a'", index, 1) for index in (5, 6)] == [True, False]
    found = {
        (index, attempt): [(each.index, pickle.loads(each.body)) for each in messages[1:]]
        for index, attempt, messages in inherited.settled()
    }
    assert found == {(0, 0): [(0, "first")], (2, 0): [], (5, 1): [(5, None)]}
