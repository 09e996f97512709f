"""Runs the commands of docs/guides/runbook.md, with no more rights than the page says that they need."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import botocore.session
import pytest
import yaml
from s3fs import S3FileSystem

from arraynode.controller.manifests import manifests
from tests.cluster.plugin import read_kubeconfig
from tests.cluster.witnesses import PodWitness
from tests.controller.test_controller import fetch, until
from tests.controller.test_controller import rig as rig
from tests.test_docs import ROOT, RUNBOOK, blocks, check_example, console_examples

NO_PODS = {
    "apiVersion": "v1",
    "kind": "ResourceQuota",
    "metadata": {"name": "pods"},
    "spec": {"hard": {"pods": 0}},
}


def kubeconfig_of_an_editor(cluster, path):
    installed = manifests(namespace=cluster.namespace, image="unused", allow_prefixes=[])
    cluster.apply(
        *(each for each in installed if each["metadata"]["name"] in ("arraynode:view", "arraynode:edit"))
    )
    cluster.kubectl("create", "serviceaccount", "editor")
    cluster.kubectl(
        "create",
        "rolebinding",
        "editor",
        "--clusterrole=edit",
        f"--serviceaccount={cluster.namespace}:editor",
    )
    until(lambda: "arraynodes" in cluster.kubectl("get", "clusterrole", "edit", "--output=json"))
    config, _ = read_kubeconfig(cluster)
    config["users"][0]["user"] = {"token": cluster.kubectl("create", "token", "editor").strip()}
    config["contexts"][0]["context"]["namespace"] = cluster.namespace
    path.write_text(json.dumps(config))
    return {"KUBECONFIG": str(path)}


def keys_of_a_reader(cluster):
    bucket = f"arn:aws:s3:::{cluster.bucket}"
    rights = {
        "Effect": "Allow",
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": [bucket, f"{bucket}/*"],
    }
    sts = botocore.session.Session().create_client("sts", endpoint_url=cluster.s3_endpoint)
    granted = sts.assume_role(
        RoleArn="arn:aws:iam::0:role/reader",
        RoleSessionName="reader",
        Policy=json.dumps({"Version": "2012-10-17", "Statement": [rights]}),
    )["Credentials"]
    key, secret, token = (granted[name] for name in ("AccessKeyId", "SecretAccessKey", "SessionToken"))
    with pytest.raises(PermissionError):
        S3FileSystem(endpoint_url=cluster.s3_endpoint, key=key, secret=secret, token=token).pipe_file(
            f"{cluster.bucket}/x", b""
        )
    return {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret, "AWS_SESSION_TOKEN": token}


def test_an_editor_who_can_only_read_the_bucket_follows_the_runbook(rig, cluster, tmp_path):
    document = shutil.copytree(ROOT / "docs/examples", tmp_path / "examples") / "squares.yaml"
    document.write_text(document.read_text().replace("busybox:1.37", cluster.busybox_image))
    admin = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    editor = admin | kubeconfig_of_an_editor(cluster, tmp_path / "kubeconfig")
    reader = editor | keys_of_a_reader(cluster)
    controller = rig.start(
        allow_prefixes=[f"{rig.allowed}/{{namespace}}"],
        default_prefix=rig.allowed,
        copilot_image=cluster.copilot_image,
        storage_secret=cluster.storage_secret,
    )

    with PodWitness(cluster) as pods:
        for command, shown in console_examples(RUNBOOK):
            if command.startswith("arraynode retry"):
                before_retry = set(pods.created)
            if command.startswith("kubectl delete"):
                cluster.apply(NO_PODS)
            env = admin if "manifests" in command else editor if "--data" in command else reader
            done = subprocess.run(
                ["sh", "-c", command], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=400
            )
            check_example(command, shown, done)

    retried = sorted(pod for uid, pod in pods.created.items() if uid not in before_retry)
    assert retried == [("squares", index, 1) for index in (9, 19, 29)]
    fetched = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    squares = [each["outputs"]["stdout"] for each in fetched if each["phase"] == "succeeded"]
    assert squares == [f"{number**2}\n" for number in range(30) if number % 10 != 9]
    assert cluster.s3.find(cluster.bucket) == []

    [alerts] = map(yaml.safe_load, blocks(RUNBOOK, "yaml"))
    served = fetch(controller, "/metrics")[1]
    assert set(re.findall(r"arraynode_\w+", str(alerts))) <= set(re.findall(r"^\w+", served, re.MULTILINE))
    assert f'arraynode_items_total{{namespace="{cluster.namespace}",outcome="succeeded"}} 30.0' in served
