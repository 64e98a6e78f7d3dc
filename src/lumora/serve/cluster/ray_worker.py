"""Runs a worker as a Ray Serve application, whose number of replicas follows the load."""

import asyncio
import logging
import socket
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
from lumora.serve.cluster.replica import Replica, ReplicaCoordinator
from lumora.serve.database import data_folder
from lumora.serve.limits import MIB
from lumora.serve.protocol import Worker, WorkerMessage, WorkerSpec, worker_lost
from lumora.serve.settings import ServerSettings
from lumora.storage import digest

_PIECE_BYTES = 64 * MIB  # A model file is sent in pieces, so no process reads all of it at once.
_MAX_ATTEMPTS = 3  # For a request whose replica is lost.
_RAY_ERRORS = (RayError, RayServeException)
_LOGGING = {"log_level": "WARNING", "enable_access_log": False}


class RayCluster:
    """The connection to Ray. Ray Serve's control calls block, so they run on one thread."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings, self.control_thread = settings, ThreadPoolExecutor(1)
        server_id = digest(socket.gethostname(), data_folder(settings.data).resolve())[:8]
        self.prefix = f"lumora-{server_id}-"  # Of the names of this server's applications.
        logging.getLogger("ray.serve").disabled = True
        try:
            ray.init(settings.ray, logging_level=logging.ERROR, log_to_driver=False)
            # Ray's HTTP proxy would let requests bypass the API keys.
            serve.start(proxy_location="Disabled", logging_config=_LOGGING)
        except (ConnectionError, RuntimeError, ValueError, *_RAY_ERRORS) as error:
            remedy = "run this on one of its machines, and give the address of its head node"
            raise LumoraError(f"cannot join Ray at {settings.ray} ({error}): {remedy}") from error
        for name in serve.status().applications:
            if name.startswith(self.prefix):  # An earlier run of this server was killed.
                serve.delete(name)

    def close(self) -> None:
        self.control_thread.shutdown()
        ray.shutdown()

    async def control(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self.control_thread.submit(function, *arguments))


class RayWorker(Worker):
    is_local = False

    def __init__(self, cluster: RayCluster) -> None:
        super().__init__()
        self._cluster, self._name = cluster, cluster.prefix + uuid.uuid4().hex[:8]
        self._forwarding: dict[int, asyncio.Task[None]] = {}
        self._coordinator: Any = None
        self._handle: Any = None

    async def _start(self, spec: WorkerSpec) -> WorkerMessage:
        try:
            await self._cluster.control(self._create_application, spec)
            result: WorkerMessage = await self._handle.load_result.remote()
        except _RAY_ERRORS as error:
            raise LumoraError(f"Ray could not start a replica: {error}") from error
        self._counting_task = asyncio.create_task(self._count_replicas())
        self._stream = self._handle.options(stream=True, method_name="call")
        return result

    def _send(self, request_id: int, message: WorkerMessage) -> None:
        self._forwarding[request_id] = asyncio.create_task(self._forward(request_id, message))

    def _cancel(self, request_id: int) -> None:
        self._coordinator.cancel.remote(request_id)

    def _terminate(self) -> None:
        for task in self._forwarding.values():
            task.cancel()
        self._cluster.control_thread.submit(self._delete_application)

    async def _forward(self, request_id: int, request: WorkerMessage) -> None:
        """Stream a replica's reply. Try another if it is lost before the client has seen any."""
        has_streamed, last = False, worker_lost("was lost with its replica")
        for _ in range(_MAX_ATTEMPTS):
            with suppress(*_RAY_ERRORS):
                async for message in self._stream.remote(request_id, request):
                    if message.is_last:
                        last = message
                        break
                    has_streamed |= bool(message.payload)
                    self._deliver(request_id, message)
            if has_streamed or last.fields.get("error", {}).get("status") != 503:
                break
        del self._forwarding[request_id]
        self._deliver(request_id, last)

    async def _count_replicas(self) -> None:
        while self.is_alive:
            with suppress(KeyError, *_RAY_ERRORS):
                status = await self._cluster.control(serve.status)
                deployments = status.applications[self._name].deployments.values()
                self.replicas = sum(d.replica_states.get("RUNNING", 0) for d in deployments)
            await asyncio.sleep(1)

    def _create_application(self, spec: WorkerSpec) -> None:
        settings, identity, pieces = self._cluster.settings, "", []
        if spec.is_exported:
            modified = Path(spec.source).stat().st_mtime_ns
            identity = digest(self._cluster.prefix, spec.source, modified)
            with open(spec.source, "rb") as file:
                pieces = [ray.put(piece) for piece in iter(partial(file.read, _PIECE_BYTES), b"")]
        # On any other node, the coordinator would keep the autoscaler from releasing that node.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor = ray.remote(ReplicaCoordinator).options(num_cpus=0, scheduling_strategy=here)
        self._coordinator = actor.remote(pieces)
        spec = spec._replace(cache=None, threads=spec.threads or 1)
        resources = {"num_cpus": spec.threads, "num_gpus": 1 if spec.device == "cuda" else 0}
        deployment = serve.deployment(
            Replica,
            ray_actor_options=resources | {"memory": spec.memory},
            max_ongoing_requests=2 * settings.replica_requests,
            autoscaling_config=_autoscaling_config(settings),
            health_check_period_s=2,
            logging_config=_LOGGING,
        )
        application = deployment.bind(spec, identity, self._coordinator)
        target = serve.RunTarget(application, self._name, None)
        (self._handle,) = serve.run_many([target], wait_for_applications_running=False)

    def _delete_application(self) -> None:
        if self._handle:  # Its metrics thread would otherwise reconnect to Ray after `close`.
            self._handle.shutdown()
        serve.delete(self._name, _blocking=False)
        if self._coordinator:
            ray.kill(self._coordinator)


def _autoscaling_config(settings: ServerSettings) -> dict[str, Any]:
    """The server deletes an idle application. If the server has died, Ray scales it to zero."""
    return {
        "min_replicas": 0,
        "initial_replicas": 1,
        "max_replicas": settings.max_replicas,
        "target_ongoing_requests": settings.replica_requests,
        "look_back_period_s": 5,
        "metrics_interval_s": 1,
        "upscale_delay_s": 2,
        "downscale_delay_s": min(settings.keep_alive, 60),
        "downscale_to_zero_delay_s": settings.keep_alive + 30,
    }
