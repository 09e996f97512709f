from arraynode import ArrayNode, ArraySpec, MapPhase, Status
from arraynode.testing import SimulatedPods


def test_no_attempt_of_an_abandoned_batch_is_used_again_and_only_the_one_in_hand_pays():
    spec, pods = ArraySpec(name="m", size=3, batch=3, system_retries=0, keep_going=True), SimulatedPods()
    node, status = ArrayNode(spec, executor=pods, clock=pods.clock), Status.initial(spec)
    while not pods.live:
        status = node.reconcile(status).status
    pods.lose_node(0)
    while not status.done:
        pods.tick(10)
        status = node.reconcile(status).status
    assert (status.phase, pods.launched) == (MapPhase.FAILED, [(0, 0), (1, 1), (2, 1)])
    assert [each.cause for each in status.subtasks()] == ["abandoned: it was never seen to end", "", ""]
