"""What items ask for, and what their jobs and workers then get."""

import math

import pytest

from arraynode import ArraySpec, PodOptions, Task
from arraynode.core.sizes import ItemSizes, for_slots, size_of

GI = 1 << 30


def sizes_of(name, placeholder, values, **options):
    sizes = ItemSizes({name: placeholder}, **options)
    sizes.add(enumerate({"x": value} for value in values))
    return sizes


@pytest.mark.parametrize(
    ("name", "placeholder", "value", "amount"),
    [
        ("memory", "{{x}}", "4G", 4e9),
        ("memory", "{{ inputs.x }}", " 4Gi\n", 4 * GI),
        ("memory", "{{x}}Gi", 1.5, 1.5 * GI),
        ("memory", "{{x}}", 512_000_000, 512e6),
        ("cpu", "{{x}}", "500m", 0.5),
        ("nvidia.com/gpu", "{{x}}", 0, 0),
        ("timeout", "{{x}}", "1h30m", 5400),
        ("timeout", "{{x}}m", 2, 120),
        ("timeout", "{{x}}", "off", math.inf),
    ],
)
def test_a_value_means_what_it_means_in_the_flag(name, placeholder, value, amount):
    assert size_of({name: placeholder}, {"x": value}) == {name: amount}


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("memory", "lots", "must be a quantity"),
        ("memory", None, "must be a quantity"),
        ("memory", "9e99", "must be a quantity"),
        ("memory", "4000", "under a megabyte"),
        ("memory", "512m", "under a megabyte"),
        ("cpu", -1, "must be a quantity"),
        ("nvidia.com/gpu", "0.5", "whole number"),
        ("timeout", 0, "above 0"),
        ("timeout", True, "above 0"),
    ],
)
def test_a_wrong_value_is_refused_with_its_item_and_input(name, value, words):
    with pytest.raises(ValueError, match=f"item 1 .*input 'x'.*{words}"):
        sizes_of(name, "{{x}}", ["3000000", value])


@pytest.mark.parametrize(
    ("gibibytes", "usual", "too_large"),
    [
        ([1, 64], 1, [1]),
        ([4] * 19 + [8], 4, [19]),
        ([2, 3, 3, 4, 4, 5, 5, 6, 50, 60], 6, [8, 9]),
        ([1, 8, 8], 8, []),
        ([7], 7, []),
    ],
)
def test_a_worker_suits_the_usual_item(gibibytes, usual, too_large):
    sizes = sizes_of("memory", "{{x}}Gi", gibibytes)
    assert (sizes.of_slot, sizes.too_large(range(len(gibibytes)))) == ({"memory": usual * GI}, too_large)


def test_a_huge_first_row_of_a_stream_does_not_size_the_later_workers():
    sizes = sizes_of("memory", "{{x}}Gi", [64])
    sizes.add([(1, {"x": 1}), (2, {"x": 1})])
    assert sizes.of_slot == {"memory": GI}


def test_a_long_timeout_needs_a_job_of_its_own_only_where_jobs_have_time_limits():
    limits = [10, 10, 600, "1d", "off"]
    assert sizes_of("timeout", "{{x}}", limits).too_large(range(5)) == []
    assert sizes_of("timeout", "{{x}}", limits, worker_seconds=800).too_large(range(5)) == [3, 4]


def test_slots_multiply_the_resources_and_not_the_time():
    assert for_slots({"cpu": 0.5, "timeout": 60}, 3) == {"cpu": 1.5, "timeout": 60}


def test_a_job_asks_for_no_device_if_its_item_wants_none():
    pod = PodOptions(resources={"nvidia.com/gpu": "{{g}}", "cpu": "{{c}}", "memory": "1G"})
    assert pod.resources_after(0, {"nvidia.com/gpu": 0, "cpu": 1.5}) == {"memory": "1G", "cpu": "1500m"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"timeout_seconds": "{{y}}"}, "timeout '{{y}}' names no input: the inputs are x"),
        ({"timeout_seconds": "90"}, "must be a number"),
        ({"pod": PodOptions(resources={"cpu": "{{index}}"})}, "cpu '{{index}}' names no input"),
        ({"pod": PodOptions(resources={"cpu": "2*{{x}}"})}, "give one placeholder"),
    ],
)
def test_a_spec_refuses_a_wrong_placeholder(fields, words):
    task = Task(command=["true"], inputs={"x": "int"})
    with pytest.raises(ValueError, match=words):
        ArraySpec(name="m", task=task, size=1, output_prefix="out", **fields)


@pytest.mark.parametrize(("text", "seconds"), [("00:10:00", 600), ("1-02:00:01", 93_601)])
def test_a_timeout_may_be_spelled_as_for_slurm(text, seconds):
    assert size_of({"timeout": "{{limit}}"}, {"limit": text}) == {"timeout": seconds}
