"""All that the server knows of a worker, wherever that runs.

A request is one message, and its answer is one or more. The last has `"last"`, and with it any
`"used"` or `"refusal"`. A payload is an HTTP body, or a piece of one: the server reads none.
"""

import asyncio
import json
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from lumora.serve.refusals import RefusalError

FRAME = struct.Struct("<QIQ")  # The request's number, and the lengths of fields and payload.


class Message(NamedTuple):
    fields: dict[str, Any]
    payload: bytes = b""

    def framed(self, number: int) -> bytes:
        text = json.dumps(self.fields).encode()
        return b"".join((FRAME.pack(number, len(text), len(self.payload)), text, self.payload))

    def check(self) -> "Message":
        if refusal := self.fields.get("refusal"):
            raise RefusalError(**refusal)
        return self


def refusing(error: RefusalError) -> dict[str, Any]:
    """The fields of a last message that carries an error."""
    refusal = {"status": error.status, "message": str(error)}
    return {"last": True, "refusal": refusal | {"param": error.param, "code": error.code}}


class Spec(NamedTuple):
    """What a worker loads. With no `cache`, it uses the user's.

    `source` is a `.lumora` file, or else a library model. A rehearsal compiles all that could
    ever be needed, and `options` are for a language model.
    """

    name: str
    version: int
    source: str
    is_file: bool
    cache: str | None
    search: float | None
    device: str
    threads: int | None
    most_batch: int
    options: dict[str, Any]
    is_rehearsal: bool = False
    memory: int = 0  # What it is expected to need.


class Call(Protocol):
    async def receive(self) -> Message:
        """The next message. If the worker dies, that is a last one with a refusal."""

    def cancel(self) -> None:
        """Ask for an early last message, which still says what was used."""


class QueuedCall:
    def __init__(self, cancel: Callable[[], object]) -> None:
        self.messages, self._cancel = asyncio.Queue[Message](), cancel

    async def receive(self) -> Message:
        return await self.messages.get()

    def cancel(self) -> None:
        self._cancel()


class Worker(Protocol):
    is_alive: bool
    is_local: bool  # Then it counts against this machine's budget.
    count: int  # Of the processes that serve for it.
    heard: float  # When it last sent anything, by the monotonic clock.

    async def load(self, spec: Spec) -> dict[str, Any]:
        """Start, verify and compile. It gives the model's description."""

    def call(self, message: Message) -> Call: ...

    def memory(self) -> int:
        """The bytes that it holds on this machine, apart from mapped files."""

    def stop(self, reason: str) -> None:
        """End it at once. Its calls are refused with the reason."""
