"""One map from each surface. Each function runs it to its end, and checks it against the ledger."""

import json
import sys
from contextlib import suppress
from pathlib import Path

import yaml

from tests.cli.shell import ARRAYNODE, sh
from tests.cluster.controller import resource
from tests.soak.ledger import digest, input_of
from tests.soak.world import FailedCommand

PODS_AT_ONCE = 2
SYSTEM_RETRIES = 50
"""More than the faults can use up. No map has other retries: no fault is the task's."""
SYSTEM_TIMEOUT_SECONDS = 45


def printing_command(world, name, size, draw):
    """Its pods have no copilot, so the results come from their logs."""
    items = [f"{name}.{index}" for index in range(size)]
    stdout = _run_command(world, name, items, "", _script(world, name, "{{item}}"))
    world.ledger.check(name, items, stdout.splitlines())


def workers_printing(world, name, size, draw):
    """Its results come through the workers' reports and the journal."""
    items = [f"{name}.{index}" for index in range(2 * size)]
    flags = f"--slots {draw.randint(1, 3)} {_copilot_flags(world, name)}"
    stdout = _run_command(world, name, items, flags, _script(world, name, "{{item}}"))
    world.ledger.check(name, items, stdout.splitlines())


def command_with_files(world, name, size, draw):
    urls = [f"{world.web.url}/input/{name}/{index}?signature={'5' * 300}" for index in range(size)]
    flags = (
        f"--input item:file --output receipt:str --output copy:file --batch {draw.randint(1, 3)}"
        f" {_copilot_flags(world, name)}"
    )
    _run_command(world, name, urls, flags, _copying_script(world, name))
    _check_files(world, name, size)


def resource_with_files(world, name, size, draw):
    cluster = world.cluster
    urls = [f"s3://{cluster.bucket}/inputs/{name}/{index}" for index in range(size)]
    cluster.s3.pipe({url: input_of(name, index) for index, url in enumerate(urls)})
    spec = {
        "items": {"glob": f"s3://{cluster.bucket}/inputs/{name}/*"},
        "outputs": {"receipt": "str", "copy": "file"},
        "image": cluster.busybox_image,
        "command": sh(_copying_script(world, name)),
        "outputPrefix": f"{cluster.prefix}/{name}",
        "batch": draw.choice(["auto", "auto", 1, 3]),
    }
    cluster.apply(resource("ArrayNode", name, parallelism=PODS_AT_ONCE, systemRetries=SYSTEM_RETRIES, **spec))
    conditions = {}
    while conditions.get("Complete") != "True":
        assert not world.is_over.wait(2), f"{name} never ended: {conditions}"
        status = json.loads(cluster.kubectl("get", "arraynode", name, "--output=json")).get("status", {})
        conditions = {each["type"]: each["status"] for each in status.get("conditions", ())}
    if conditions["Succeeded"] != "True":
        raise FailedCommand(f"{name} failed: {status | {'state': ...}}")
    _check_files(world, name, size)
    cluster.kubectl("delete", "arraynode", name, "--wait=false")


def python_function(world, name, size, draw):
    items = [f"{name}.{index}" for index in range(size)]
    options = {
        "executor": "kubernetes",
        "namespace": world.cluster.namespace,
        "output_prefix": f"{world.cluster.prefix}/{name}",
        "copilot_image": world.cluster.copilot_image,
        "storage_secret": world.s3.storage_secret,
        "parallelism": PODS_AT_ONCE,
        "system_retries": SYSTEM_RETRIES,
        "start_timeout": SYSTEM_TIMEOUT_SECONDS,
        "batch": draw.randint(2, 4),
        "dir": draw.choice([name, None]),
    }
    argument = json.dumps([f"{world.ledger.url}/receipt/{name}", items, options])
    stdout = world.run("caller", sys.executable, Path(__file__).with_name("caller.py"), argument)
    world.ledger.check(name, items, json.loads(stdout))


SURFACES = printing_command, workers_printing, command_with_files, resource_with_files, python_function


def serve_resources(world):
    """The controller, as a process that goes through the proxies, and is restarted as a Deployment's is."""
    flags = (
        f"controller --namespace {world.cluster.namespace} --allow-prefix s3://{world.cluster.bucket}"
        f" --copilot-image {world.cluster.copilot_image} --storage-secret {world.s3.storage_secret}"
        " --address 127.0.0.1 --port 0 --lease-duration 6 --renew-deadline 4 --retry-period 1"
    )
    while not world.is_over.wait(0.5):
        with suppress(FailedCommand):
            world.run("controller", *ARRAYNODE, *flags.split())


def define_resources(world):
    flags = "manifests --namespace unused --image unused --allow-prefix s3://unused"
    objects = yaml.safe_load_all(world.run("manifests", *ARRAYNODE, *flags.split()))
    crds = [each for each in objects if each and each["kind"] == "CustomResourceDefinition"]
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": crds})
    world.cluster.kubectl("apply", "--server-side", "--force-conflicts", "--filename=-", input=listed)
    world.cluster.kubectl("wait", "--for=condition=Established", "--filename=-", input=listed)


def _copilot_flags(world, name):
    return (
        f"--output-prefix {world.cluster.prefix}/{name} --copilot-image {world.cluster.copilot_image}"
        f" --storage-secret {world.s3.storage_secret}"
    )


def _script(world, name, seen):
    url = f"{world.ledger.url}/receipt/{name}"
    return f"trap 'exit 1' TERM; sleep 1; wget -qO- {url}/{{{{index}}}}/{seen}"


def _copying_script(world, name):
    script = _script(world, name, "$seen")
    return (
        "seen=$(tee {{outputs.copy}} < {{item}} | md5sum | cut -c-32); " + script + " > {{outputs.receipt}}"
    )


def _run_command(world, name, items, flags, script):
    (world.folder / f"{name}.txt").write_text("\n".join(items))
    flags += (
        f" --dir {name} --items {name}.txt -j {PODS_AT_ONCE} --system-retries {SYSTEM_RETRIES}"
        f" --start-timeout {SYSTEM_TIMEOUT_SECONDS}s"
        f" --executor kubernetes --namespace {world.cluster.namespace} --image {world.cluster.busybox_image}"
    )
    role = "runner-" + name.partition("-")[0]
    return world.run(role, *ARRAYNODE, "run", *flags.split(), "--", *sh(script))


def _check_files(world, name, size):
    s3 = world.cluster.s3
    [path] = s3.glob(f"{world.cluster.prefix}/{name}/**/results.jsonl")
    outputs = [json.loads(line)["outputs"] for line in s3.cat(path).splitlines()]
    digests = [digest(input_of(name, index)) for index in range(size)]
    world.ledger.check(name, digests, [each["receipt"].strip() for each in outputs])
    assert [digest(s3.cat(each["copy"])) for each in outputs] == digests, f"{name} has a damaged file"
    s3.rm([each["copy"] for each in outputs])
