import re

from hypothesis import given
from hypothesis import strategies as st

from arraynode.core.jobs import Attempt
from arraynode.core.spec import ArraySpec
from arraynode.executors.backend import job_name, map_id
from arraynode.executors.kubernetes.names import identify, job_name_of, map_ids, pod_labels, pod_name


def pod_of(spec, key):
    return {"metadata": {"name": pod_name(spec, key), "labels": pod_labels(spec, key), "namespace": "demo"}}


def is_ours(pod, spec, key):
    return job_name_of(pod) in [job_name(each, key) for each in map_ids(spec, "demo")]


@given(st.text(min_size=1) | st.text("a-_ B", min_size=20), st.integers(0, 10**7), st.integers(0, 10**9))
def test_any_map_gets_valid_names_that_lead_back_to_the_job(name, index, number):
    spec, key = ArraySpec(name=name, size=1), Attempt(index, number)
    assert re.fullmatch("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", pod_name(spec, key))
    assert identify(pod_of(spec, key)) == (map_id(spec.uid), key)


@given(st.text("a-_ B", min_size=20), st.integers(0, 10**9))
def test_a_worker_is_found_by_its_number_whatever_labels_its_template_brings(name, number):
    spec, key = ArraySpec(name=name, size=1), Attempt(number, 0)
    labels = pod_labels(spec, Attempt(3, 1)) | pod_labels(spec, key, is_worker=True)
    name = pod_name(spec, key, is_worker=True)
    assert len(name) <= 63
    assert identify({"metadata": {"name": name, "labels": labels}}) == (map_id(spec.uid), key)


def test_maps_with_similar_names_do_not_collide():
    names = ["a", "A", "a-1", "a_1", "x" * 80 + "1", "x" * 80 + "2", "日", "本"]
    keys = [Attempt(1, 11), Attempt(11, 1)]
    assert len({pod_name(ArraySpec(name=name, size=1), key) for name in names for key in keys}) == 16


def test_other_pods_are_not_ours():
    spec, key = ArraySpec(name="a", size=1), Attempt(0, 0)
    assert is_ours(pod := pod_of(spec, key), spec, key)
    assert not is_ours(pod, ArraySpec(name="a", uid="other", size=1), key)
    assert not is_ours({"metadata": pod["metadata"] | {"namespace": "other"}}, spec, key)
    assert not is_ours({"metadata": pod["metadata"] | {"labels": None}}, spec, key)
    assert not is_ours({"metadata": pod["metadata"] | {"name": "a-copy-for-debugging"}}, spec, key)
