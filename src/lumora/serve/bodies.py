"""Receives a request body, into memory or into a file, within limits on its size and time."""

import asyncio
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

from starlette.requests import Request

from lumora.serve.errors import ApiError
from lumora.serve.limits import MIB
from lumora.serve.service import Service


async def read(request: Request, service: Service, stack: ExitStack, limit: int) -> bytes:
    """Return the whole body. It counts against the quota of queued bytes until `stack` closes."""
    chunks: list[bytes] = []
    total, deadline = 0, service.settings.deadline
    _check_size(_content_length(request), limit)
    stack.callback(lambda: service.queued_bytes.release(total))
    try:
        async with asyncio.timeout(deadline):
            async for chunk in request.stream():
                _check_size(total + len(chunk), limit)
                service.queued_bytes.acquire(len(chunk))
                total += len(chunk)
                chunks.append(chunk)
    except TimeoutError:
        raise ApiError(408, f"the request body took over {deadline:g} s to arrive") from None
    return b"".join(chunks)


async def save(request: Request, path: Path, service: Service) -> None:
    """Stream an upload to the disk. The deadline applies to each chunk, and not to the whole."""
    deadline = service.settings.deadline
    _check_size(_content_length(request), service.max_upload_bytes)
    # The disk must hold the file, and its packed weights in both the plain and the tuned cache.
    if 3 * _content_length(request) > shutil.disk_usage(path.parent).free:
        raise ApiError(507, "the server needs free disk space of three times this file's size")
    with path.open("wb") as file:
        chunks = request.stream()
        try:
            while chunk := await asyncio.wait_for(anext(chunks), deadline):
                _check_size(file.tell() + len(chunk), service.max_upload_bytes)
                await asyncio.to_thread(file.write, chunk)
        except TimeoutError:
            raise ApiError(408, f"the upload stalled for {deadline:g} s") from None
        file.flush()
        await asyncio.to_thread(os.fsync, file.fileno())


def _content_length(request: Request) -> int:
    return int(request.headers.get("content-length", 0))


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"the body is over this server's limit of {limit / MIB:,g} MiB")
