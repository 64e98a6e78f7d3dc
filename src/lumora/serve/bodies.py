"""Taking in a request's body, within its limits of size and time."""

import asyncio
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

from starlette.requests import Request

from lumora.serve.refusals import RefusalError
from lumora.serve.service import Service
from lumora.serve.settings import MIB, MOST_REQUEST_BYTES


async def read(request: Request, service: Service, stack: ExitStack) -> bytes:
    """The whole body. It counts against the queues' bytes until the stack is closed."""
    chunks, total, deadline = list[bytes](), 0, service.settings.deadline
    _check_size(_declared(request), MOST_REQUEST_BYTES)
    stack.callback(lambda: service.queued_bytes.give_back(total))
    try:
        async with asyncio.timeout(deadline):
            async for chunk in request.stream():
                _check_size(total + len(chunk), MOST_REQUEST_BYTES)
                service.queued_bytes.take(len(chunk))
                total += len(chunk)
                chunks.append(chunk)
    except TimeoutError:
        raise RefusalError(408, f"the body took over {deadline:g} s to come") from None
    return b"".join(chunks)


async def save(request: Request, path: Path, service: Service) -> None:
    """Stream the body to the disk, for as long as it keeps coming."""
    most, patience = service.settings.most_upload_bytes, service.settings.deadline
    _check_size(_declared(request), most)
    # The file, and its weights as they are laid out for each of two plans.
    if 3 * _declared(request) > shutil.disk_usage(path.parent).free:
        raise RefusalError(507, "the server's disk lacks room for three times this file")
    with path.open("wb") as file:
        chunks = request.stream()
        try:
            while chunk := await asyncio.wait_for(anext(chunks), patience):
                _check_size(file.tell() + len(chunk), most)
                await asyncio.to_thread(file.write, chunk)
        except TimeoutError:
            raise RefusalError(408, f"no more of the file came for {patience:g} s") from None
        file.flush()
        await asyncio.to_thread(os.fsync, file.fileno())


def _declared(request: Request) -> int:
    return int(request.headers.get("content-length", 0))


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise RefusalError(413, f"the body is over this server's limit of {most / MIB:,g} MiB")
