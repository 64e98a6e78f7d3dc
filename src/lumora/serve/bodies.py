"""Taking in a request's body, within its limits of size and time."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from starlette.requests import Request

from lumora.serve.refusals import RefusalError
from lumora.serve.service import Service
from lumora.serve.settings import MIB, MOST_REQUEST_BYTES


def _declared(request: Request) -> int:
    return int(request.headers.get("content-length", 0))


async def _chunks(request: Request, most: int, patience: float) -> AsyncIterator[bytes]:
    total, stream = 0, request.stream()
    while max(total, _declared(request)) <= most:
        try:
            async with asyncio.timeout(patience):
                chunk = await anext(stream)
        except TimeoutError:
            raise RefusalError(408, f"no more of the body came for {patience:g} s") from None
        if not chunk:
            return
        if (total := total + len(chunk)) <= most:
            yield chunk
    raise RefusalError(413, f"the body is over this server's limit of {most / MIB:,g} MiB")


@asynccontextmanager
async def held(request: Request, service: Service) -> AsyncIterator[bytes]:
    """The whole body, counted against the queues' bytes until the block ends."""
    chunks, deadline = list[bytes](), service.settings.deadline
    taken = 0
    try:
        try:
            async with asyncio.timeout(deadline):
                async for chunk in _chunks(request, MOST_REQUEST_BYTES, deadline):
                    service.queued_bytes.take(len(chunk))
                    taken += len(chunk)
                    chunks.append(chunk)
        except TimeoutError:
            raise RefusalError(408, f"the body took over {deadline:g} s to come") from None
        body = b"".join(chunks)
        chunks.clear()
        yield body
    finally:
        service.queued_bytes.give_back(taken)


async def save(request: Request, path: Path, service: Service) -> None:
    """Stream the body to the disk."""
    most, patience = service.settings.most_upload_bytes, service.settings.deadline
    # The file, and its weights as they are laid out for each of two plans.
    if most >= _declared(request) > shutil.disk_usage(path.parent).free / 3:
        raise RefusalError(507, "the server's disk lacks room for three times this file")
    with path.open("wb") as file:
        async for chunk in _chunks(request, most, patience):
            await asyncio.to_thread(file.write, chunk)
        file.flush()
        await asyncio.to_thread(os.fsync, file.fileno())
