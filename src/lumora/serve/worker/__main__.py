"""A worker's main loop: load the model, then alternately read new requests and run one batch."""

import gc
import json
import math
import os
import select
import signal
import socket
import sys
import threading
import time
from functools import partial

from lumora.errors import LumoraError
from lumora.serve.errors import ApiError
from lumora.serve.protocol import FRAME_HEADER, WorkerMessage, WorkerSpec
from lumora.serve.worker.handler import RequestHandler, WorkerRequest
from lumora.serve.worker.loading import load_handlers

_MAX_READ_SECONDS = 0.05  # A steady stream of new requests delays a batch by at most this long.


class _ServerConnection:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._socket.set_inheritable(False)
        self._requests: dict[int, WorkerRequest] = {}
        self._poller = select.poll()  # Unlike select(), this takes a descriptor of any number.
        self._poller.register(self._socket, select.POLLIN)

    def wait_for_message(self, seconds: float | None) -> bool:
        return bool(self._poller.poll(None if seconds is None else 1000 * seconds))

    def receive(self) -> WorkerRequest | None:
        """Read one message. It is a new request, or else it cancels an earlier one."""
        request_id, fields_size, payload_size = FRAME_HEADER.unpack(self._read(FRAME_HEADER.size))
        message = WorkerMessage(json.loads(self._read(fields_size)), self._read(payload_size))
        if not message.fields.get("cancel"):
            self._requests[request_id] = WorkerRequest(message, partial(self._send, request_id))
            return self._requests[request_id]
        if request_id in self._requests:
            self._requests[request_id].is_cancelled = True
        return None

    def _send(self, request_id: int, message: WorkerMessage) -> None:
        if message.is_last:
            del self._requests[request_id]
        self._socket.sendall(message.to_frame(request_id))

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (chunk := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionError
            data += chunk
        return data


def _exit_with_server() -> None:
    """Wait for the server to close standard input, then kill this process and its compilers."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _dispatch(handlers: list[RequestHandler], request: WorkerRequest) -> None:
    try:
        matching = [h for h in handlers if request.fields["route"] in h.metadata["routes"]]
        if not matching:
            raise LumoraError(
                "this model takes no tensors: use the OpenAI API, at /v1, or /classify"
            )
        matching[0].submit(request)
    except LumoraError as error:
        request.fail(error)
    except MemoryError:
        request.fail(ApiError(413, "there is not enough memory for this request"))
    request.body = b""  # It has been decoded, so its memory can go.


def _max_wait(handlers: list[RequestHandler]) -> float | None:
    waits = [handler.max_wait() for handler in handlers]
    return min((wait for wait in waits if wait is not None), default=None)


def _serve(server: _ServerConnection) -> None:
    load_request = server.receive()
    assert load_request
    try:
        handlers, metadata = load_handlers(WorkerSpec(**load_request.fields))
    except (LumoraError, OSError, MemoryError) as error:
        return load_request.fail(LumoraError(str(error) or "the model does not fit in memory"))
    gc.freeze()  # A graph has many objects, and a collection that visits them would add latency.
    load_request.finish(metadata=metadata)
    while True:
        read_until = math.inf
        while time.monotonic() < read_until and server.wait_for_message(_max_wait(handlers)):
            if request := server.receive():
                _dispatch(handlers, request)
            read_until = min(read_until, time.monotonic() + _MAX_READ_SECONDS)
        for handler in handlers:
            if handler.max_wait() is not None:
                handler.step()


if __name__ == "__main__":
    threading.Thread(target=_exit_with_server, daemon=True).start()
    try:
        _serve(_ServerConnection(int(sys.argv[1])))
    except ConnectionError:
        _exit_with_server()
