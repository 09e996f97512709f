"""The commands on a resource and on its prefix, for a user who may edit the namespace and read the bucket."""

import json
import os
from pathlib import Path

import botocore.session
import pytest
import yaml

from arraynode import Run
from tests.cluster.controller import DeployedController, eventually
from tests.cluster.witnesses import PodWitness

SCRIPT = "echo out {{index}}; case {{index}} in 1|3) [ $MENDED ] || { echo no luck >&2; exit 3; }; esac"
GATED = "echo early; until [ -e /go ]; do sleep 0.2; done; echo late; [ {{index}} = 0 ] || sleep 600"


def as_editor(cluster, path):
    cluster.kubectl("create", "serviceaccount", "editor")
    account = f"--serviceaccount={cluster.namespace}:editor"
    cluster.kubectl("create", "rolebinding", "editor", "--clusterrole=edit", account)
    config = yaml.safe_load(Path(cluster.kubeconfig).read_text())
    for user in config["users"]:
        user["user"] = {"token": cluster.kubectl("create", "token", "editor").strip()}
    path.write_text(yaml.safe_dump(config))
    return {"KUBECONFIG": str(path)}


def as_reader(cluster):
    keys = {
        name.lower(): cluster.environment[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    }
    sts = botocore.session.Session().create_client(
        "sts", "us-east-1", endpoint_url=cluster.s3_endpoint, **keys
    )
    rule = {"Effect": "Allow", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": ["arn:aws:s3:::*"]}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    role = "arn:aws:iam::000000000000:role/reader"
    login = sts.assume_role(RoleArn=role, RoleSessionName="reader", Policy=policy)["Credentials"]
    sts.close()
    return {
        "AWS_ACCESS_KEY_ID": login["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": login["SecretAccessKey"],
        "AWS_SESSION_TOKEN": login["SessionToken"],
    }


def test_a_user_reads_and_steers_resources_and_then_reads_their_prefixes(cluster, cli, tmp_path):
    space, prefix = f"-n {cluster.namespace}", f"{cluster.prefix}/some"
    with DeployedController(cluster) as controller, PodWitness(cluster) as pods:
        quick_end = {"spec": {"terminationGracePeriodSeconds": 1}}
        cluster.apply(
            controller.map("some", 4, SCRIPT, keepGoing=True, env={"TOKEN": "hunter2"}),
            controller.map("gated", 2, GATED, podTemplate=quick_end),
            controller.map("idle", 2, suspend=True),
            controller.map("refused", 1, "echo {{nothing}}"),
        )
        limited = os.environ | as_editor(cluster, tmp_path / "kubeconfig") | as_reader(cluster)

        def user(flags, *command, code=0):
            return cli(f"{flags} {space}", *command, code=code, env=limited)

        def run(name):
            return Run.open(f"arraynode/{name}", namespace=cluster.namespace)

        some = run("some")
        assert [result.phase.label for result in some.follow()] == ["succeeded", "failed"] * 2
        assert "exit code 3: items 1, 3\n" in user("status arraynode/some").stdout
        assert user("logs arraynode/some 3").stdout == "out 3\nno luck\n"
        assert "nothing" in run("refused").wait(60).reason
        with pytest.raises(ValueError, match=r"has not begun: .*nothing"):
            run("refused").results()
        listed = [" ".join(line.split()[:4]) for line in user("ls").stdout.splitlines()]
        assert listed[1:] == [
            "arraynode/idle suspended: 2 items,",
            "arraynode/refused failed: 0 items",
            "arraynode/some failed: 4 items,",
        ]

        eventually(lambda: 0 in pods.running("gated"))
        follower = cli.start(f"logs arraynode/gated 0 --follow {space}", env=limited)
        assert follower.stdout.readline() == "early\n"
        cluster.kubectl("exec", pods.running("gated")[0], "--", "touch", "/go")
        assert (follower.stdout.read(), follower.wait()) == ("late\n", 0)
        assert "has not ended" in user("rm arraynode/gated", code=2).stderr
        assert "aborted: 2 items, 1 succeeded, 1 aborted" in user("abort arraynode/gated").stderr

        with pytest.raises(ValueError, match="--only is for run folders"):
            some.retry([1])
        with pytest.raises(ValueError, match="the API server says"):
            some.retry(system_retries=9)
        printed = "out 0\nout 1\nout 2\nout 3\n"
        assert user("retry arraynode/some --memory 64Mi --env MENDED=1").stdout == printed
        again = [key for key in sorted(pods.created.values()) if key[2]]
        assert again == [("some", 1, 1), ("some", 3, 1)]
        assert some.spec.pod.resources == {"memory": "64Mi"}
        assert user("run --items-from arraynode/some --dir next", "echo", "{{item}}").stdout == printed

        idle = run("idle")
        idle.scale(1)
        assert (idle.spec.parallelism, idle.spec.suspend) == (1, True)
        cluster.kubectl("delete", "arraynode", "idle", "--timeout=1m")
        assert idle.wait(60).reason == "the resource was deleted"

        assert "arraynode: " in user("rm arraynode/some --data", code=2).stderr
        assert user("rm arraynode/some").stderr == f"its data stays in {prefix}\n"
        cli(f"rm arraynode/gated --data {space}")
        eventually(lambda: cluster.kubectl("get", "arraynodes", "-o=name").count("\n") == 1)

    with pytest.raises(ValueError, match="there is no arraynode/some in the namespace"):
        run("some")
    assert user(f"results {prefix} --field stdout").stdout == printed
    assert b"hunter2" not in cluster.s3.cat(f"{prefix}/final-status.json")
    cli(f"rm --data {prefix}")
    assert not cluster.s3.find(prefix)
    assert not cluster.s3.find(f"{cluster.prefix}/gated")
