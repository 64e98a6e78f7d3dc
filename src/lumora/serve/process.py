"""A worker that is a process on this machine, at the other end of a socket pair."""

import asyncio
import itertools
import json
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

import psutil

from lumora.serve.interface import FRAME, Message, QueuedCall, Spec, refusing
from lumora.serve.refusals import RefusalError

_SECRETS = ("LUMORA_API_KEY", "LUMORA_ADMIN_KEY")


class ProcessWorker:
    is_local, count = True, 1

    def __init__(self) -> None:
        self.is_alive, self.heard = True, time.monotonic()
        self._calls: dict[int, QueuedCall] = {}
        self._numbers = itertools.count()
        self._process: asyncio.subprocess.Process | None = None
        self._reason = ""

    async def load(self, spec: Spec) -> dict[str, Any]:
        ours, theirs = socket.socketpair()
        environment = {name: x for name, x in os.environ.items() if name not in _SECRETS}
        with theirs:
            reader, self._writer = await asyncio.open_unix_connection(sock=ours, limit=1 << 20)
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "lumora.serve.worker", str(theirs.fileno())),
                stdin=asyncio.subprocess.PIPE,  # It ends when this closes, however the server dies.
                pass_fds=[theirs.fileno()],
                env=environment | ({"LUMORA_CACHE": spec.cache} if spec.cache else {}),
                start_new_session=True,  # So that its compilers can be ended with it.
            )
        self._reading = asyncio.create_task(self._read(reader, self._process))
        if not self.is_alive:
            self._kill()
        answer = await self.call(Message(spec._asdict())).receive()
        return answer.check().fields["description"]

    def call(self, message: Message) -> QueuedCall:
        number = next(self._numbers)
        call = self._calls[number] = QueuedCall(
            lambda: self._send(number, Message({"cancel": True}))
        )
        if self.is_alive:
            self._send(number, message)
        else:
            self._refuse_all()
        return call

    def memory(self) -> int:
        if self._process and self.is_alive:
            with suppress(psutil.Error):
                held = psutil.Process(self._process.pid).memory_info()
                return held.rss - getattr(held, "shared", 0)
        return 0

    def stop(self, reason: str) -> None:
        if self.is_alive:
            self.is_alive, self._reason = False, reason
            self._kill()
            self._refuse_all()

    def _kill(self) -> None:
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _send(self, number: int, message: Message) -> None:
        if number in self._calls and not self._writer.is_closing():
            self._writer.write(message.framed(number))

    def _refuse_all(self) -> None:
        error = RefusalError(503, f"the worker {self._reason}: send the request again")
        while self._calls:
            self._calls.popitem()[1].messages.put_nowait(Message(refusing(error)))

    async def _read(
        self, reader: asyncio.StreamReader, process: asyncio.subprocess.Process
    ) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                number, first, second = FRAME.unpack(await reader.readexactly(FRAME.size))
                fields = json.loads(await reader.readexactly(first))
                message = Message(fields, await reader.readexactly(second))
                self.heard = time.monotonic()
                if call := self._calls.get(number):
                    call.messages.put_nowait(message)
                    if fields.get("last"):
                        del self._calls[number]
        self._writer.close()
        status = await process.wait()
        how = f"signal {-status}" if status < 0 else f"status {status}"
        self.stop(f"ended unexpectedly, with {how}")
