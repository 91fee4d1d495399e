"""A TCP proxy that counts bytes, and can delay them or cut connections in mid-message."""

import asyncio
import contextlib
import random
import threading
import time

_READ_BYTES = 2**18
_QUEUED_READS = 64


class Proxy:
    """Runs in a thread of its own. `delay` and `cut_chance` may be set at any time."""

    def __init__(self, host: str, target: tuple[str, int], seed: int = 0) -> None:
        self.delay = 0.0  # seconds, each way
        self.cut_chance = 0.0  # for each read
        self.cuts = self.delayed = 0
        self.bytes = {"up": 0, "down": 0}  # to and from the target
        self._target, self._random = target, random.Random(seed)
        self._links: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._accept, host, 0))
        self.endpoint = f"{host}:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._shut(), self._loop).result(30)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _shut(self) -> None:
        self._server.close()
        for link in self._links:
            link.cancel()
        await asyncio.gather(*self._links, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = self._loop.create_task(self._link(reader, writer))
        self._links.add(link)
        link.add_done_callback(self._links.discard)

    async def _link(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.ExitStack() as cleanup, contextlib.suppress(OSError):
            cleanup.callback(writer.close)
            far_reader, far_writer = await asyncio.open_connection(*self._target)
            cleanup.callback(far_writer.close)
            up, down = asyncio.Queue(_QUEUED_READS), asyncio.Queue(_QUEUED_READS)
            readers = [self._read(reader, up), self._read(far_reader, down)]
            writers = [self._write(up, far_writer, "up"), self._write(down, writer, "down")]
            tasks = [asyncio.create_task(one) for one in (*readers, *writers)]
            for task in tasks:
                cleanup.callback(task.cancel)
            await asyncio.wait(tasks[len(readers) :], return_when=asyncio.FIRST_COMPLETED)

    async def _read(self, reader: asyncio.StreamReader, queue: asyncio.Queue) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(_READ_BYTES):
                await queue.put((time.monotonic() + self.delay, data))
        await queue.put(None)

    async def _write(self, queue: asyncio.Queue, writer: asyncio.StreamWriter, way: str) -> None:
        with contextlib.suppress(OSError):
            while entry := await queue.get():
                due, data = entry
                if (wait := due - time.monotonic()) > 0:
                    self.delayed += 1
                    await asyncio.sleep(wait)
                if self.cut_chance and self._random.random() < self.cut_chance:
                    self.cuts += 1
                    writer.write(data[: self._random.randrange(len(data))])
                    return
                self.bytes[way] += len(data)
                writer.write(data)
                await writer.drain()
