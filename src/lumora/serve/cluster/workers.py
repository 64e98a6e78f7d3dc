"""A worker that is an application of Ray Serve, with as many replicas as its load asks for."""

import asyncio
import itertools
import logging
import socket
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lumora.errors import LumoraError
from lumora.serve.cluster.replica import Depot, Replica
from lumora.serve.interface import Message, QueuedCall, Spec, refusing
from lumora.serve.refusals import RefusalError
from lumora.serve.settings import MIB, Settings
from lumora.storage import digest

_PIECE_BYTES, _TRIES = 64 * MIB, 3
_RAY_ERRORS = (RayError, RayServeException)
_LOGGING = {"log_level": "WARNING", "enable_access_log": False}


class Cluster:
    """Serve's own calls block, so they are made on one thread, and in order."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.control = settings, ThreadPoolExecutor(1)
        self.prefix = f"lumora-{digest(socket.gethostname(), settings.data.resolve())[:8]}-"
        logging.getLogger("ray.serve").disabled = True
        try:
            ray.init(settings.ray, logging_level=logging.ERROR, log_to_driver=False)
            # Its proxy would be a way around the keys.
            serve.start(proxy_location="Disabled", logging_config=_LOGGING)
        except (ConnectionError, RuntimeError, ValueError, *_RAY_ERRORS) as error:
            remedy = "run this on one of its machines, and give the address of its head"
            raise LumoraError(f"cannot join Ray at {settings.ray} ({error}): {remedy}") from error
        for name in serve.status().applications:  # What this server left, if it was killed.
            if name.startswith(self.prefix):
                serve.delete(name)

    def close(self) -> None:
        self.control.shutdown()
        ray.shutdown()

    def worker(self) -> "RayWorker":
        return RayWorker(self)

    async def do(self, action: Callable[[], Any]) -> Any:
        return await asyncio.wrap_future(self.control.submit(action))


class RayWorker:
    is_local = False

    def __init__(self, cluster: Cluster) -> None:
        self.is_alive, self.heard, self.count = True, time.monotonic(), 0
        self._cluster, self._name = cluster, cluster.prefix + uuid.uuid4().hex[:8]
        self._calls: dict[QueuedCall, asyncio.Task[None]] = {}
        self._numbers, self._reason = itertools.count(), ""
        self._depot: Any = None
        self._handle: Any = None

    async def load(self, spec: Spec) -> dict[str, Any]:
        try:
            await self._cluster.do(partial(self._deploy, spec))
            loaded = Message(await self._handle.describe.remote())
        except _RAY_ERRORS as error:
            raise LumoraError(f"Ray could not start a replica: {error}") from error
        self.count, self._counting = 1, asyncio.create_task(self._count())
        self._stream = self._handle.options(stream=True, method_name="call")
        return loaded.check().fields["description"]

    def call(self, message: Message) -> QueuedCall:
        number = next(self._numbers)
        call = QueuedCall(lambda: call in self._calls and self._depot.cancel.remote(number))
        if self.is_alive:
            self._calls[call] = asyncio.create_task(self._carry(number, message, call))
        else:
            call.messages.put_nowait(_refusal(self._reason))
        return call

    def memory(self) -> int:
        return 0

    def stop(self, reason: str) -> None:
        if self.is_alive:
            self.is_alive, self._reason = False, reason
            while self._calls:
                call, task = self._calls.popitem()
                task.cancel()
                call.messages.put_nowait(_refusal(reason))
            self._cluster.control.submit(self._delete)

    async def _carry(self, number: int, sent: Message, call: QueuedCall) -> None:
        """If a replica is lost before any of its answer has gone out, another gets the request."""
        has_begun, last = False, _refusal("was lost with its replica")
        for _ in range(_TRIES):
            with suppress(*_RAY_ERRORS):
                async for message in self._stream.remote(number, sent):
                    self.heard = time.monotonic()
                    if message.fields.get("last"):
                        last = message
                        break
                    has_begun |= bool(message.payload)
                    call.messages.put_nowait(message)
            if has_begun or last.fields.get("refusal", {}).get("status") != 503:
                break
        del self._calls[call]
        call.messages.put_nowait(last)

    async def _count(self) -> None:
        while self.is_alive:
            with suppress(KeyError, *_RAY_ERRORS):
                status = (await self._cluster.do(serve.status)).applications[self._name]
                self.count = sum(
                    x.replica_states.get("RUNNING", 0) for x in status.deployments.values()
                )
            await asyncio.sleep(1)

    def _deploy(self, spec: Spec) -> None:
        settings, identity, pieces = self._cluster.settings, "", []
        if spec.is_file:
            status = Path(spec.source).stat()
            identity = digest(self._cluster.prefix, spec.source, status.st_mtime_ns)
            with open(spec.source, "rb") as file:
                pieces = [ray.put(x) for x in iter(partial(file.read, _PIECE_BYTES), b"")]
        # Anywhere else, it would keep the autoscaler from giving that machine back.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._depot = ray.remote(Depot).options(num_cpus=0, scheduling_strategy=here).remote(pieces)
        spec = spec._replace(cache=None, threads=spec.threads or 1)
        needs = {"num_cpus": spec.threads, "num_gpus": int(spec.device == "cuda")}
        deployment = serve.deployment(
            Replica,
            ray_actor_options=needs | {"memory": spec.memory},
            max_ongoing_requests=2 * settings.replica_requests,
            autoscaling_config=_scaling(settings),
            health_check_period_s=2,
            logging_config=_LOGGING,
        )
        target = serve.RunTarget(deployment.bind(spec, identity, self._depot), self._name, None)
        (self._handle,) = serve.run_many([target], wait_for_applications_running=False)

    def _delete(self) -> None:
        if self._handle:  # Its thread would go on reporting, and join Ray again after `close`.
            self._handle.shutdown()
        serve.delete(self._name, _blocking=False)
        if self._depot:
            ray.kill(self._depot)


def _scaling(settings: Settings) -> dict[str, Any]:
    """The server removes an idle application. Should it be gone, Ray still ends the replicas."""
    return {
        "min_replicas": 0,
        "initial_replicas": 1,
        "max_replicas": settings.most_replicas,
        "target_ongoing_requests": settings.replica_requests,
        "look_back_period_s": 5,
        "metrics_interval_s": 1,
        "upscale_delay_s": 2,
        "downscale_delay_s": min(settings.keep_alive, 60),
        "downscale_to_zero_delay_s": settings.keep_alive + 30,
    }


def _refusal(reason: str) -> Message:
    return Message(refusing(RefusalError(503, f"the worker {reason}: send the request again")))
