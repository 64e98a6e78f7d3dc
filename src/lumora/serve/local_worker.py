"""Runs a worker as a child process, and exchanges messages with it over a socket pair."""

import asyncio
import json
import os
import signal
import socket
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress

import psutil

from lumora.serve.limits import MIB
from lumora.serve.protocol import FRAME_HEADER, Worker, WorkerMessage, WorkerSpec

_SECRET_VARIABLES = ("LUMORA_API_KEY", "LUMORA_ADMIN_KEY")


class LocalWorker(Worker):
    _process: Process | None = None

    def __init__(self, budget: int | None = None) -> None:
        """A language model's default context keeps within the server's `budget`, in bytes."""
        super().__init__()
        self._default_environment = {"LUMORA_MEMORY": str(budget)} if budget else {}

    def memory_bytes(self) -> int:
        """Its reservation, or its resident memory apart from mapped files if that is more."""
        resident = 0
        if self._process and self.is_alive:
            with suppress(psutil.Error):
                info = psutil.Process(self._process.pid).memory_info()
                resident = info.rss - getattr(info, "shared", 0)
        return max(self.reserved_bytes, resident) if self.is_alive else 0

    async def _start(self, spec: WorkerSpec) -> WorkerMessage:
        server_end, worker_end = socket.socketpair()
        environment = {k: value for k, value in os.environ.items() if k not in _SECRET_VARIABLES}
        if spec.cache:
            environment["LUMORA_CACHE"] = spec.cache
        with worker_end:
            reader, self._writer = await asyncio.open_unix_connection(sock=server_end, limit=MIB)
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "lumora.serve.worker", str(worker_end.fileno())),
                stdin=PIPE,  # The worker exits when this closes, so it never outlives the server.
                pass_fds=[worker_end.fileno()],
                env=self._default_environment | environment,
                start_new_session=True,  # Killing the process group then kills its compilers too.
            )
        self._reader_task = asyncio.create_task(self._read_replies(reader, self._process))
        if not self.is_alive:  # It was stopped before there was a process to kill.
            self._terminate()
        return await self.submit(WorkerMessage(spec._asdict())).receive()

    def _send(self, request_id: int, message: WorkerMessage) -> None:
        if not self._writer.is_closing():
            self._writer.write(message.to_frame(request_id))

    def _cancel(self, request_id: int) -> None:
        self._send(request_id, WorkerMessage({"cancel": True}))

    def _terminate(self) -> None:
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _read_replies(self, reader: asyncio.StreamReader, process: Process) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                header = await reader.readexactly(FRAME_HEADER.size)
                request_id, fields_size, payload_size = FRAME_HEADER.unpack(header)
                fields = json.loads(await reader.readexactly(fields_size))
                payload = await reader.readexactly(payload_size)
                self._deliver(request_id, WorkerMessage(fields, payload))
        self._writer.close()
        status = await process.wait()
        cause = f"signal {-status}" if status < 0 else f"status {status}"
        self.stop(f"ended unexpectedly, with {cause}")
