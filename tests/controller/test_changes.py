from arraynode.controller.changes import ChangeListener


def named(name, uid):
    return {"metadata": {"namespace": "n", "name": name, "uid": uid}}


def test_what_a_new_list_lacks_is_deleted_before_its_namesake_comes():
    told = []
    listener = ChangeListener("maps", lambda each, deleted: told.append((each["metadata"]["uid"], deleted)))
    listener.listed(iter([named("a", "1"), named("b", "2")]))
    listener.changed(named("b", "2"), deleted=True)
    told.clear()
    listener.listed(iter([named("a", "3")]))
    assert told == [("1", True), ("3", False)]
