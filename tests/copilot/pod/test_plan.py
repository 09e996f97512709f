from pathlib import Path

from attrs import evolve

from copilot.pod.plan import decode_plan

V1 = (Path(__file__).parents[2] / "samples/pod-plan/v1.json").read_text()


def test_only_a_plan_of_version_1_takes_fields_from_the_environment(monkeypatch):
    bare = decode_plan(V1)
    assert (bare.command, bare.uid, bare.follows_success) == (["echo", "{{item}}"], None, False)
    monkeypatch.setenv("ARRAYNODE_MAP_UID", "map")
    monkeypatch.setenv("ARRAYNODE_FOLLOWS_SUCCESS", "1")
    whole = evolve(bare, uid="map", follows_success=True)
    assert (decode_plan(V1), decode_plan(bare.encode())) == (whole, bare)
    monkeypatch.setenv("ARRAYNODE_MAP_UID", "other")
    assert decode_plan(whole.encode()) == whole
