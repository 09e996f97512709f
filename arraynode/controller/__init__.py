"""The ArrayNode custom resource and its controller.

The controller runs the same loop as a `Host`, `hosting/loop/loop.py`, with resources as its store. Read
`leader.py` first, then `lifecycle.py`, `store.py` and `resource.py`.

It uses no operator library. kopf would supply watches, retries and finalizers, but kopf saves by merge patch
after a handler returns, and its peering is not a Lease. The guarded apply and the election would still have
to be written here.
"""
