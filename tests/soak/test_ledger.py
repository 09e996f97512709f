import pytest

from tests.soak.ledger import Ledger


@pytest.mark.parametrize(
    "results",
    ["b a", "a", "a b b", "a a", "a invented", "a of-another-map", "a from-a-damaged-input", "a misplaced"],
)
def test_the_ledger_refuses_wrong_results(results):
    with Ledger("127.0.0.1") as ledger:
        receipts = {
            "a": ledger.issue("map", 0, "x"),
            "b": ledger.issue("map", 1, "y"),
            "of-another-map": ledger.issue("other", 1, "y"),
            "from-a-damaged-input": ledger.issue("map", 1, "z"),
            "misplaced": ledger.issue("map", 0, "y"),
        }
    ledger.check("map", "xy", [receipts["a"], receipts["b"]])
    with pytest.raises(AssertionError, match="wrong results"):
        ledger.check("map", "xy", [receipts.get(each, each) for each in results.split()])
