"""A Temporal worker for the workflow `RunMap`. TEMPORAL_ADDRESS names the server."""

import asyncio
import signal

from temporal_activity import RunMap, run_map
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.worker import Worker


async def main() -> None:
    client = await Client.connect(**ClientConfig.load_client_connect_config())
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    # A map on a LocalExecutor uses every CPU, so a worker takes one map at a time.
    async with Worker(
        client, task_queue="maps", workflows=[RunMap], activities=[run_map], max_concurrent_activities=1
    ):
        await stop.wait()


if __name__ == "__main__":
    asyncio.run(main())
