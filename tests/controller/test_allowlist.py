import pytest

from arraynode.controller.allowlist import Allowlist

ALLOWED = Allowlist(["s3://bucket/team/", "gs://whole"])


@pytest.mark.parametrize(
    ("allowed", "refused"),
    [
        ("s3://bucket/team", "s3://bucket"),
        ("s3://bucket/team/b/x", "s3://bucket/team-b/x"),
        ("gs://whole/x", "gs://whole-other/x"),
        ("s3://bucket/team/x", "gs://bucket/team/x"),
        ("s3://bucket/team/*/x", "s3://bucket/team*/x"),
        ("s3://bucket/team/..x", "s3://bucket/team/../x"),
        ("s3://bucket/team/%20/x", "s3://bucket/team/%2e%2E/x"),
        ("s3://bucket/team/a\\x", "s3://bucket/team/..\\x"),
        ("s3://bucket/team/a:b", "s3://bucket/team/a::file:///data"),
        ("s3://bucket/team/x.zip", "zip::s3://bucket/team/x.zip"),
        ("s3://bucket/team/", "bucket/team/"),
    ],
)
def test_only_what_lies_under_a_prefix_is_allowed(allowed, refused):
    ALLOWED.check(allowed, "n")
    with pytest.raises(ValueError, match="is not allowed"):
        ALLOWED.check(refused, "n")


@pytest.mark.parametrize(
    "place",
    ["team-b", "team-ab", "team", "Team-a", "team-a*", "team-a/../team-b", "team%2Da", "{namespace}", ""],
)
def test_a_namespace_gets_only_its_own_prefixes(place):
    allowlist = Allowlist(["s3://bucket/{namespace}", "s3://data-{namespace}/in"])
    for pattern in ("s3://bucket/{}/x", "s3://data-{}/in/x"):
        allowlist.check(pattern.format("team-a"), "team-a")
        with pytest.raises(ValueError, match="is not allowed"):
            allowlist.check(pattern.format(place), "team-a")


def test_with_no_prefix_nothing_is_allowed():
    with pytest.raises(ValueError, match="--allow-prefix"):
        Allowlist([]).check("s3://bucket/x", "n")


@pytest.mark.parametrize("prefix", ["", "/data", "file:///data", "file://data", "local://data", "s3://"])
def test_the_local_disk_cannot_be_allowed(prefix):
    with pytest.raises(ValueError, match="only remote URLs"):
        Allowlist([prefix])


@pytest.mark.parametrize(
    "url", ["s3://key:hunter2@bucket/x", "s3://key:hunter2/more@bucket/x", "https://host/x?a=/&token=hunter2"]
)
def test_a_refusal_does_not_repeat_credentials(url):
    with pytest.raises(ValueError, match="is not allowed") as refusal:
        ALLOWED.check(url, "n")
    assert "hunter2" not in str(refusal.value)
