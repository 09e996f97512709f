import pickle
from pathlib import Path

from arraynode.functions.remote.inherited import InheritedCalls, noted_keys
from copilot.formats.calls import Kind, Message, many

SAMPLE = Path(__file__).parents[2] / "samples/parcel-keys/v1"


def test_the_calls_of_the_sample_answer_those_with_their_keys_and_no_others():
    inherited = InheritedCalls(noted_keys(SAMPLE))
    assert [inherited.claim(key, index, 0) for index, key in enumerate(["'a'", "'c'", "'b'"])] == [1, 0, 1]
    assert not list(inherited.settled())
    inherited.take(3, [many(7, ["first"]), Message(Kind.RAISED, 8), Message(Kind.RETURNED, 9, body=b"N.")])
    assert [inherited.claim("'a'", index, 1) for index in (5, 6)] == [True, False]
    found = {
        (index, attempt): [(each.index, pickle.loads(each.body)) for each in messages]
        for index, attempt, messages in inherited.settled()
    }
    assert found == {(0, 0): [(0, "first")], (2, 0): [], (5, 1): [(5, None)]}
