"""One request's way to a worker and back: queued, timed, metered, and then answered."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lumora.errors import LumoraError
from lumora.serve import bodies, usage
from lumora.serve.interface import Call, Message, Worker
from lumora.serve.refusals import RefusalError
from lumora.serve.runner import Runner
from lumora.serve.service import Service


class Relay(Response):
    """`name` is the deployment's, or finds that in the body."""

    def __init__(
        self,
        service: Service,
        request: Request,
        name: str | Callable[[bytes], str],
        fields: dict[str, Any],
    ) -> None:
        super().__init__()
        self._service, self._request, self._name, self._fields = service, request, name, fields
        self._deadline, self._has_begun = service.settings.deadline, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as stack:
            # Where it can be, a request is refused before its body takes any memory.
            if isinstance(self._name, str):
                runner = stack.enter_context(self._admitted(self._name))
            body = await stack.enter_async_context(bodies.held(self._request, self._service))
            if not isinstance(self._name, str):
                runner = stack.enter_context(self._admitted(self._name(body)))
            try:
                await self._exchange(runner, Message(self._fields, body), receive, send)
            except RefusalError as error:
                if not self._has_begun:
                    raise
                event = f"data: {json.dumps(error.body(scope['path']))}\n\n".encode()
                await self._pass_on(Message({"last": True}, event), send)

    @contextmanager
    def _admitted(self, name: str) -> Iterator[Runner]:
        runner, status, start = self._service.deployments[name].runner, 200, time.monotonic()
        try:
            with runner.admitted(), self._service.tuning.paused():
                yield runner
        except ClientDisconnect:
            status = 499  # As nginx has it.
            raise
        except Exception as error:
            status = RefusalError.of(error).status if isinstance(error, LumoraError) else 500
            raise
        finally:
            self._service.metrics.note_answer(name, status, time.monotonic() - start)

    async def _exchange(self, runner: Runner, sent: Message, receive: Receive, send: Send) -> None:
        start = time.monotonic()
        try:
            async with asyncio.timeout(self._deadline):
                worker = await runner.worker()
        except TimeoutError:
            raise RefusalError(503, f"{runner.spec.name} is still starting", retry=5) from None
        sent.fields["waited"] = time.monotonic() - start
        call = worker.call(sent)
        leaving = asyncio.ensure_future(receive())  # All that can come now is the caller's leaving.
        leaving.add_done_callback(lambda _: call.cancel())
        try:
            while True:
                message = await self._receive(call, worker)
                if "used" in message.fields:
                    self._meter(runner, message.fields)
                if leaving.done() and message.fields.get("last"):
                    raise ClientDisconnect
                await self._pass_on(message.check(), send)
                if message.fields.get("last"):
                    return
        finally:
            leaving.cancel()

    async def _receive(self, call: Call, worker: Worker) -> Message:
        """At the deadline, a worker that is busy with others gives it up, and a silent one ends."""
        patience = self._deadline
        while patience > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    return await call.receive()
            call.cancel()
            patience = worker.heard + self._deadline - time.monotonic()
        worker.stop(f"was stopped after {self._deadline:g} s without an answer")
        raise RefusalError(504, f"the model gave no answer in {self._deadline:g} s (--deadline)")

    def _meter(self, runner: Runner, fields: dict[str, Any]) -> None:
        """It is stored before the answer ends, so whatever was answered is on record."""
        service, name, used = self._service, runner.spec.name, usage.Used(**fields["used"])
        key = self._request.scope["caller"].name
        usage.record(service.database, key, name, used, service.settings.price)
        service.metrics.note_work(name, fields)
        runner.note(used.seconds)

    async def _pass_on(self, message: Message, send: Send) -> None:
        is_last = bool(message.fields.get("last"))
        if not (message.payload or is_last):
            return  # A sign of life.
        # A caller that reads nothing must not keep its place for ever.
        with suppress(TimeoutError):
            async with asyncio.timeout(self._deadline):
                if not self._has_begun:
                    self._has_begun, headers = True, message.fields.get("headers", {})
                    headers |= {"content-length": str(len(message.payload))} if is_last else {}
                    raw = [(name.encode(), x.encode()) for name, x in headers.items()]
                    await send({"type": "http.response.start", "status": 200, "headers": raw})
                piece = {"body": message.payload, "more_body": not is_last}
                return await send({"type": "http.response.body", **piece})
        raise ClientDisconnect
