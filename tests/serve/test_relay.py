"""The relay between a client and a worker, with a stand-in for each."""

import asyncio

from starlette.requests import Request

from lumora.serve import usage
from lumora.serve.deployment import Deployment
from lumora.serve.keys import ANONYMOUS
from lumora.serve.protocol import Worker, WorkerMessage, WorkerSpec
from lumora.serve.relay import RelayResponse
from lumora.serve.service import Service
from lumora.serve.settings import ServerSettings


class StreamsUntilCancelled(Worker):
    async def _start(self, spec):
        return WorkerMessage({"metadata": {"memory": 0}})

    def _send(self, request_id, message):
        for _ in range(2):
            self._deliver(request_id, WorkerMessage({"headers": {}}, b"data: {}\n\n"))

    def _cancel(self, request_id):
        used = {"seconds": 2.0, "output_tokens": 7}
        self._deliver(request_id, WorkerMessage({"last": True, "usage": used}))

    def _terminate(self):
        pass


async def relay_to_a_client_that_stops_reading(settings):
    service, incoming = Service(settings), asyncio.Queue()
    service.pool.new_worker = StreamsUntilCancelled
    spec = WorkerSpec("m", "m", "reference", None, 1, {})
    service.deployments.by_name["m"] = Deployment(spec, {"memory": 0}, None, settings, service.pool)
    scope = {"type": "http", "path": "/v1/completions", "headers": [], "caller": ANONYMOUS}
    incoming.put_nowait({"type": "http.request", "body": b"{}"})

    async def send(message):
        await asyncio.Event().wait()

    async with service.running():
        await RelayResponse(service, Request(scope, incoming.get), "m")(scope, incoming.get, send)
        return usage.totals(service.database)


def test_a_stream_whose_client_stops_reading_is_metered(tmp_path):
    settings = ServerSettings(tmp_path, deadline=0.2, price=3, search=0)
    (row,) = asyncio.run(relay_to_a_client_that_stops_reading(settings))
    assert (row["requests"], row["output_tokens"], row["cost"]) == (1, 7, 6.0)
