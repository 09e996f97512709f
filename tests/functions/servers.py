"""A loopback server that notes when each request comes, and a client for it."""

import asyncio
import threading
import time
from contextlib import contextmanager


@contextmanager
def slow_server(seconds, refuses=lambda item, tries: False):
    """Yields its port, and the list of (time, item) that it fills."""
    arrivals, tries = [], {}

    async def answer(reader, writer):
        item = int(await reader.readline())
        arrivals.append((time.monotonic(), item))
        tries[item] = tries.get(item, 0) + 1
        await asyncio.sleep(seconds)
        writer.write(b"busy\n" if refuses(item, tries[item]) else b"%d\n" % -item)
        writer.close()

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(answer, "127.0.0.1", 0, backlog=1000))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield server.sockets[0].getsockname()[1], arrivals
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        loop.close()


async def ask(port, item):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"%d\n" % item)
    answer = await reader.readline()
    writer.close()
    if answer == b"busy\n":
        raise ConnectionRefusedError
    return int(answer)


def most_in_a_second(arrivals):
    times = [moment for moment, _ in arrivals]
    return max(sum(start <= moment < start + 1 for moment in times) for start in times)
