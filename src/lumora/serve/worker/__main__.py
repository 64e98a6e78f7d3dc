"""A worker's loop: take in what has arrived, run one step, and again."""

import gc
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from functools import partial

from lumora.errors import LumoraError
from lumora.serve.interface import FRAME, Message, Spec
from lumora.serve.refusals import RefusalError
from lumora.serve.worker.jobs import Handler, Job
from lumora.serve.worker.loading import Handlers

# A stream of arrivals may hold up the work for no longer than this.
_MOST_READING_SECONDS = 0.05


class _Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._socket.set_inheritable(False)
        self._jobs: dict[int, Job] = {}
        # Unlike select(), this takes a descriptor of any number.
        self._arrivals = select.poll()
        self._arrivals.register(self._socket, select.POLLIN)

    def is_ready(self, seconds: float | None) -> bool:
        return bool(self._arrivals.poll(None if seconds is None else 1000 * seconds))

    def receive(self) -> Job | None:
        """A new job, unless the message cancels an earlier one."""
        number, first, second = FRAME.unpack(self._read(FRAME.size))
        message = Message(json.loads(self._read(first)), self._read(second))
        if not message.fields.get("cancel"):
            return self._jobs.setdefault(number, Job(message, partial(self._send, number)))
        if job := self._jobs.get(number):
            job.is_cancelled = True
        return None

    def _send(self, number: int, message: Message) -> None:
        if message.fields.get("last"):
            del self._jobs[number]
        self._socket.sendall(message.framed(number))

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionError
            data += more
        return data


def _end_with_the_server() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _submit(handler: Handler, job: Job) -> None:
    try:
        handler.submit(job)
    except LumoraError as error:
        job.refuse(error)
    except MemoryError:
        job.refuse(RefusalError(413, "the request needs more memory than there is"))
    job.payload = b""


def _work(channel: _Channel) -> None:
    first = channel.receive()
    assert first
    try:
        handler = Handlers(Spec(**first.fields))
    except (LumoraError, OSError, MemoryError) as error:
        return first.refuse(LumoraError(str(error) or "the model does not fit in memory"))
    gc.freeze()  # A graph has many objects, and looking at them all would hold up a request.
    first.finish(description=handler.description)
    while True:
        end = float("inf")
        while time.monotonic() < end and channel.is_ready(handler.patience()):
            if job := channel.receive():
                _submit(handler, job)
            end = min(end, time.monotonic() + _MOST_READING_SECONDS)
        if handler.patience() is not None:
            handler.step()


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    try:
        _work(_Channel(int(sys.argv[1])))
    except ConnectionError:
        _end_with_the_server()
