"""A Temporal activity that runs one map, and a workflow that calls it. `spec` is `ArraySpec.to_dict()`."""

import asyncio
from datetime import timedelta

from temporalio import activity, common, exceptions, workflow

with workflow.unsafe.imports_passed_through():
    from arraynode import ArraySpec, Host, LocalExecutor, MapPhase


@activity.defn
async def run_map(spec: dict) -> None:
    lease_seconds = activity.info().heartbeat_timeout.total_seconds()
    with LocalExecutor() as executor, Host(executor, lease_seconds=lease_seconds) as host:
        run = host.submit(ArraySpec.from_dict(spec), refresh=True)
        ending = asyncio.ensure_future(run)
        try:
            while not ending.done():
                activity.heartbeat()
                await asyncio.wait([ending], timeout=1)
        except asyncio.CancelledError:
            # A shutdown or a timeout cancels the coroutine too, and must leave the map to the next try.
            if (why := activity.cancellation_details()) and why.cancel_requested:
                await asyncio.to_thread(run.abort, "the activity was cancelled")
                await ending
            raise
        finally:
            ending.cancel()
            await asyncio.to_thread(host.close)
    if (status := ending.result()).phase is not MapPhase.SUCCEEDED:
        raise exceptions.ApplicationError(f"the map ended as {status.phase.name}: {status.reason}")


@workflow.defn
class RunMap:
    @workflow.run
    async def run(self, spec: dict, silence_seconds: float = 30) -> None:
        await workflow.execute_activity(
            run_map,
            spec,
            start_to_close_timeout=timedelta(days=1),
            heartbeat_timeout=timedelta(seconds=silence_seconds),
            retry_policy=common.RetryPolicy(maximum_attempts=5),
            # Otherwise the workflow may close first, and the activity would never hear why it was cancelled.
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
