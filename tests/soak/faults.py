"""What goes wrong. Each fault is a generator, and is in force for a while at each `yield`."""

import json
import math
import time
from collections import Counter
from contextlib import suppress

from tests.cluster.http_faults import Answer, Cut, api_refusal, s3_refusal

FAULTS = []


def fault(function):
    FAULTS.append(function)
    return function


@fault
def expired_kubernetes_login(world, draw):
    anonymous = 'pods is forbidden: User "system:anonymous" cannot list resource "pods"'
    refusals = api_refusal(401, "Unauthorized", "Unauthorized"), api_refusal(403, "Forbidden", anonymous)
    yield from _expire(world, world.api, draw.choice(refusals))


@fault
def expired_storage_login(world, draw):
    """A new pod is spared: until an item has succeeded, its refusal would count as the user's mistake."""
    refusal = draw.choice([s3_refusal(400, "ExpiredToken"), s3_refusal(403, "RequestTimeTooSkewed")])
    served = Counter(each.client_address for each in world.s3.requests if each.status and not each.fault)
    yield from _expire(world, world.s3, lambda request: served[request.client_address] > 1 and refusal)


@fault
def api_server_not_ready(world, draw):
    message = 'pods "x" is forbidden: not yet ready to handle request'
    with world.api.rule(api_refusal(403, "Forbidden", message), "POST"):
        yield


@fault
def page_from_a_proxy(world, draw):
    page = Answer(draw.choice([404, 502]), "<html>No backend</html>", {"Content-Type": "text/html"})
    yield from _everywhere(world.api, page)


@fault
def webhook_not_ready(world, draw):
    world.webhook.refusals = draw.randint(1, 3)
    yield
    world.webhook.refusals = 0


@fault
def injected_sidecar(world, draw):
    """The mesh comes at one turn, and goes at the next."""
    if world.webhook.patches:
        world.webhook.patches.clear()
    else:
        world.webhook.inject("mesh", "trap 'exit 0' TERM; sleep 3600 & wait", first=draw.random() < 0.5)
    yield


@fault
def pod_stuck_terminating(world, draw):
    name = _some_pod(world, draw)
    _set_finalizers(world, name, ["test.arraynode.dev/lost-node"])
    _on_pod(world, "delete", "pod", name, "--grace-period=2", "--wait=false")
    yield from range(draw.choice([1, 20]))  # often for longer than the maps wait for it
    _set_finalizers(world, name, None)


@fault
def eviction(world, draw):
    name = _some_pod(world, draw)
    body = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    path = f"/api/v1/namespaces/{world.cluster.namespace}/pods/{name}/eviction"
    _on_pod(world, "create", "--raw", path, "--filename=-", input=body)
    yield


@fault
def logs_out_of_reach(world, draw):
    no_kubelet = api_refusal(500, "InternalError", "error dialing backend: connection refused")
    with world.api.rule(draw.choice([no_kubelet, Cut(5)]), "GET", r"/log\b"):
        yield


@fault
def flaky_web_server(world, draw):
    with world.web.rule(draw.choice([Answer(503), Cut(), Cut(500)])):
        yield


@fault
def cut_transfers(world, draw):
    with world.s3.rule(Cut(draw.choice([5, 50_000])), "GET", times=5), world.s3.rule(Cut(), "PUT", times=5):
        yield


@fault
def lost_answers(world, draw):
    """The server acts, and the client never learns of it."""
    with world.api.rule(Cut(0), "POST|PATCH|DELETE", times=3):
        yield


@fault
def api_outage(world, draw):
    yield from _everywhere(world.api, Cut())


@fault
def storage_outage(world, draw):
    yield from _everywhere(world.s3, draw.choice([Cut(), s3_refusal(503, "SlowDown")]))


@fault
def killed_runner(world, draw):
    yield _kill(world, draw.choice(["runner-printing", "runner-workers", "runner-command"]))


@fault
def killed_caller(world, draw):
    yield _kill(world, "caller")


@fault
def killed_controller(world, draw):
    yield _kill(world, "controller")


def _everywhere(proxy, answer):
    with proxy.rule(answer):
        proxy.drop_connections()
        yield


def _expire(world, proxy, refusal):
    world.expiries[key := object()] = math.inf
    yield from _everywhere(proxy, refusal)
    world.expiries[key] = time.monotonic()


def _kill(world, role):
    if role in world.processes:
        world.processes[role].kill()


def _some_pod(world, draw):
    return draw.choice([pod["metadata"]["name"] for pod in world.cluster.pods()] or ["none"])


def _set_finalizers(world, name, finalizers):
    patch = json.dumps({"metadata": {"finalizers": finalizers}})
    _on_pod(world, "patch", "pod", name, "--type=merge", f"--patch={patch}")


def _on_pod(world, *arguments, **options):
    """The pod may have gone, or be going."""
    with suppress(RuntimeError):
        world.cluster.kubectl(*arguments, **options)
