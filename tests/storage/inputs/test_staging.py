import pytest

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.task import Task
from arraynode.items.sources import from_lists, from_range
from arraynode.storage.inputs.staging import OtherRun, stage_items
from arraynode.storage.prefix.owner import claim_and_stage
from copilot.formats.table import ItemTable
from tests.storage.driving import stage


def task(constant=(1, 2)):
    return Task(command=["true"], inputs={"item": "int", "k": "list[int]"}, constants={"k": constant})


def test_staging_the_same_items_again_changes_nothing(tmp_path):
    table = stage_items(str(tmp_path), from_range(2, {}), task())
    written = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert list(table.rows()) == [{"item": 0, "k": [1, 2]}, {"item": 1, "k": [1, 2]}]
    assert stage_items(str(tmp_path), from_lists({"item": [0, 1]}, {}), task([1, 2])).digest == table.digest
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == written


@pytest.mark.parametrize(("items", "constant"), [([1, 0], [1, 2]), ([0], [1, 2]), ([0, 1], [3])])
def test_other_items_or_constants_are_refused(tmp_path, items, constant):
    stage_items(str(tmp_path), from_range(2, {}), task())
    with pytest.raises(OtherRun):
        stage_items(str(tmp_path), from_lists({"item": items}, {}), task(constant))


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ({"item": [1, "x"]}, "item 1, input 'item': 'x' is not an int"),
        ({"item": [1], "extra": [1]}, "'extra', which is not among"),
        ({"item": [1], "k": [[1]]}, "'k' is both a constant"),
    ],
)
def test_items_that_do_not_fit_the_task_leave_nothing_behind(tmp_path, items, message):
    with pytest.raises(ValueError, match=message):
        stage(ArraySpec(name="m", task=task(), items=items, output_prefix=str(tmp_path)))
    assert not list(tmp_path.iterdir())


def test_a_spec_without_items_needs_a_table_of_its_size(tmp_path):
    def spec(**rest):
        return ArraySpec(name="m", task=task(), output_prefix=str(tmp_path), **rest)

    def claim(size):
        claim_and_stage(spec(size=size), None, Status.initial(spec(size=size)))

    with pytest.raises(ValueError, match="no item table"):
        claim(2)
    stage(spec(items={"item": [5, 6]}))
    claim(2)
    assert ItemTable(str(tmp_path)).row(1)["item"] == 6
    with pytest.raises(OtherRun, match="holds 2 items"):
        claim(3)
