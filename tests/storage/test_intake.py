# ruff: noqa: B023
"""Open and chained maps on a bare node."""

from types import SimpleNamespace

from arraynode import ArraySpec, Task
from arraynode.core.upstream import Outputs
from tests.storage.driving import drive, values

D = Task(
    command=["sh", "-c", "echo $(({{x}} * 2)) > $ARRAYNODE_OUTPUTS/v"],
    inputs={"x": "int"},
    outputs={"v": "int"},
)


def test_smoke(tmp_path):
    for run in "12":
        a = ArraySpec(
            name="a",
            task=D,
            items=({"x": x} for x in range(5)),
            output_prefix=str(tmp_path / run / "a"),
            cache=str(tmp_path / "c"),
        )
        node, status = drive(a)
        assert values(node, status) == [0, 2, 4, 6, 8], status
        ref = Outputs(
            uid="a", name="v", type="int", size=None, read=lambda: SimpleNamespace(spec=a, status=status)
        )
        b = ArraySpec(name="b", task=D, items={"x": ref}, output_prefix=str(tmp_path / run / "b"))
        n, s = drive(b)
        assert s.phase.name == "SUCCEEDED", s
        assert values(n, s) == [0, 4, 8, 12, 16]
