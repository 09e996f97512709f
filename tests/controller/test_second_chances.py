import json

import pytest

from arraynode.kube.client import ApiError
from tests.controller.test_controller import rig  # noqa: F401 - a fixture


def test_an_item_of_a_batch_gets_more_memory_and_goes_on_from_its_checkpoint(rig):  # noqa: F811
    script = """
        echo {{index}}.$ARRAYNODE_ATTEMPT >> $ARRAYNODE_CHECKPOINT/tries
        [ {{index}} != 1 ] || dd if=/dev/zero of=/dev/null bs=90M count=1
        cat $ARRAYNODE_CHECKPOINT/tries
    """
    cluster = rig.cluster
    rig.start(copilot_image=cluster.copilot_image, storage_secret=cluster.storage_secret)
    memory = {"resources": {"memory": "64Mi"}, "maxMemory": "128Mi"}
    rig.create("grows", items={"range": 3}, batch=3, command=["sh", "-ec", script], **memory)
    rig.wait("grows", "Succeeded")
    [path] = cluster.s3.glob(f"{rig.allowed}/grows/**/results.jsonl")
    printed = [json.loads(line)["outputs"]["stdout"].split() for line in cluster.s3.cat(path).splitlines()]
    assert printed == [["0.0"], ["1.0", "1.1"], ["2.0"]]


def test_each_item_of_a_resource_has_its_own_memory_and_timeout(rig):  # noqa: F811
    size = {"resources": {"memory": "{{mb}}Mi"}, "timeoutSeconds": "{{limit}}"}
    rig.start()
    script = "[ {{index}} != 2 ] || sleep 600 & wait; dd if=/dev/zero of=/dev/null bs=60M count=1"
    items = {"values": {"mb": [128, 32, 128], "limit": ["10m", "10m", "1s"]}}
    command = ["sh", "-c", f"trap 'exit 1' TERM; {script}"]
    rig.create("sized", items=items, command=command, keepGoing=True, **size)
    assert sorted(rig.wait("sized", "Complete")["errors"]) == ["out of memory: item 1", "timed out: item 2"]
    rig.create("fraction", timeoutSeconds=1.5, suspend=True)
    for wrong in (0, "soon"):
        with pytest.raises(ApiError, match="timeoutSeconds"):
            rig.create("wrong", timeoutSeconds=wrong)
