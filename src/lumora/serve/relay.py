"""Forwards one request to a worker and streams the reply back: admission, deadline and metering."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lumora.serve import bodies, usage
from lumora.serve.auth import EXPECTED_ERRORS, as_api_error
from lumora.serve.deployment import Deployment
from lumora.serve.errors import ApiError
from lumora.serve.limits import MAX_REQUEST_BYTES
from lumora.serve.protocol import PendingRequest, Worker, WorkerMessage
from lumora.serve.service import Service


class RelayResponse(Response):
    """A response whose headers and body come from a worker.

    `model` is the deployment's name, or a function that finds the name in the request body.
    `fields` are sent to the worker along with the body.
    """

    def __init__(
        self,
        service: Service,
        request: Request,
        model: str | Callable[[bytes], str],
        max_bytes: int = MAX_REQUEST_BYTES,
        **fields: Any,
    ) -> None:
        super().__init__()
        self._service, self._request, self._model = service, request, model
        self._max_bytes = max_bytes
        self._fields = fields | {"owner": request.scope["caller"].id}
        self._deadline, self._has_sent_headers = service.settings.deadline, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as stack:
            if isinstance(self._model, str):  # Admit first, so a rejected body is not read.
                deployment = stack.enter_context(self._admit(self._model))
                body = await bodies.read(self._request, self._service, stack, self._max_bytes)
            else:
                body = await bodies.read(self._request, self._service, stack, self._max_bytes)
                deployment = stack.enter_context(self._admit(self._model(body)))
            try:
                last = await self._forward(deployment, body, receive, send)
            except EXPECTED_ERRORS as error:
                if not self._has_sent_headers:
                    raise
                if isinstance(error, ClientDisconnect):
                    return
                # It is too late for an error status, so the error is the stream's last event.
                event = json.dumps(as_api_error(error).body(scope["path"]))
                last = WorkerMessage({"last": True}, f"data: {event}\n\n".encode())
        await self._send_to_client(last, send)

    @contextmanager
    def _admit(self, name: str) -> Iterator[Deployment]:
        """Hold a place in the deployment's queue, and count the request by its final status."""
        deployment, status, start = self._service.deployments[name], 200, time.monotonic()
        try:
            with deployment.admit(), self._service.tuner.paused():
                yield deployment
        except Exception as error:
            status = as_api_error(error).status if isinstance(error, EXPECTED_ERRORS) else 500
            raise
        finally:
            self._service.metrics.record_response(name, status, time.monotonic() - start)

    async def _forward(
        self, deployment: Deployment, body: bytes, receive: Receive, send: Send
    ) -> WorkerMessage:
        """Send the request to the worker. Stream its reply, but return the last message unsent."""
        start = time.monotonic()
        worker = await deployment.running_worker(self._deadline)
        fields = self._fields | {"waited": time.monotonic() - start}
        pending = worker.submit(WorkerMessage(fields, body))
        disconnect = asyncio.ensure_future(receive())  # The body is read, so nothing else can come.
        disconnect.add_done_callback(lambda _: pending.cancel())
        has_stalled = False
        try:
            while True:
                message = await self._next_message(pending, worker)
                deployment.gauges = message.fields.get("gauges", deployment.gauges)
                if "usage" in message.fields:
                    self._meter(deployment, message.fields)
                if message.is_last:
                    if has_stalled or disconnect.done():
                        raise ClientDisconnect
                    return message.raise_for_error()
                if not message.payload or has_stalled:  # An empty message is a heartbeat.
                    continue
                try:
                    async with asyncio.timeout(self._deadline):
                        await self._send_to_client(message, send)
                except TimeoutError:
                    # The client has stopped reading. The last message still brings its usage.
                    has_stalled = True
                    pending.cancel()
        finally:
            disconnect.cancel()

    async def _next_message(self, pending: PendingRequest, worker: Worker) -> WorkerMessage:
        """At the deadline, cancel the request. Stop the worker if it answered nobody meanwhile."""
        timeout = self._deadline
        while timeout > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    while (message := await pending.receive()).fields.get("busy"):
                        continue
                    return message
            pending.cancel()
            timeout = worker.last_message_time + self._deadline - time.monotonic()
        worker.stop(f"was stopped after {self._deadline:g} s without an answer")
        raise ApiError(504, f"the model gave no answer in {self._deadline:g} s (--deadline)")

    def _meter(self, deployment: Deployment, fields: dict[str, Any]) -> None:
        """Store the usage before the response ends, so that every answer is on record."""
        service, name, key = self._service, deployment.spec.name, self._request.scope["caller"].name
        usage.record(service.database, key, name, service.settings.price, **fields["usage"])
        service.metrics.record_work(name, fields["usage"], fields.get("observations", {}))
        deployment.record_execution_time(fields["usage"]["seconds"])

    async def _send_to_client(self, message: WorkerMessage, send: Send) -> None:
        if not self._has_sent_headers:
            self._has_sent_headers, headers = True, message.fields["headers"]
            if message.is_last:
                headers["content-length"] = str(len(message.payload))
            encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": encoded})
        more = not message.is_last
        await send({"type": "http.response.body", "body": message.payload, "more_body": more})
