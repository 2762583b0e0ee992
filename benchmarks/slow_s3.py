"""A real S3 server on loopback, behind a relay that delays each request and counts the bytes sent back."""

import asyncio
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fsspec

from benchmarks.synthetic import scratch

DELAY_SECONDS = 0.03
VERBS = (b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")


@contextmanager
def slow_s3() -> Iterator[tuple[Any, Any]]:
    """Gives the server, whose own `fs` is not delayed, and a shared counter of bytes."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from s3_server import S3Server

    spawn, own = get_context("spawn"), os.sched_getaffinity(0)
    sent = spawn.Value("q", 0)
    # Storage is another machine's work, so it gets the other cores.
    os.sched_setaffinity(0, set(range(os.cpu_count() or 1)) - own or own)
    with S3Server(scratch("s3")) as server, socket.create_server(("127.0.0.1", 0)) as listener:
        relay = spawn.Process(target=_relay, args=(listener, server.ports["s3.port"], sent))
        relay.start()
        os.sched_setaffinity(0, own)
        endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with patch.dict(fsspec.config.conf, {"s3": {"endpoint_url": endpoint}}):
                yield server, sent
        finally:
            relay.kill()


def _relay(listener: socket.socket, port: int, sent: Any) -> None:
    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, outward: bool) -> None:
        with suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                if outward:
                    sent.value += len(data)
                elif data.startswith(VERBS):
                    await asyncio.sleep(DELAY_SECONDS)
                writer.write(data)
                await writer.drain()
        writer.close()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers, requests = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, requests, False), copy(answers, writer, True))

    async def serve() -> None:
        await (await asyncio.start_server(connect, sock=listener)).serve_forever()

    asyncio.run(serve())
