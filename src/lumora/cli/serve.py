"""`lumora serve`: start the service."""

from importlib.util import find_spec
from typing import Annotated

from typer import Argument, Option

from lumora.cli import options
from lumora.cli.service_options import Data, size
from lumora.errors import LumoraError

_NEEDED = ("fastapi", "llguidance", "prometheus_client", "uvicorn", "uvloop")


def serve(
    models: Annotated[
        list[str] | None,
        Argument(metavar="[MODEL]...", help="Models to serve beside those that are deployed."),
    ] = None,
    host: Annotated[str, Option(help="Any but a loopback address needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="LUMORA_API_KEY", help="A key that may call.")
    ] = None,
    admin_key: Annotated[
        str | None, Option(metavar="KEY", envvar="LUMORA_ADMIN_KEY", help="A key that may deploy.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Let this site's pages call. May be repeated.")
    ] = None,
    data: Data = None,
    price: Annotated[float, Option(help="The cost of one second of execution.")] = 0.0,
    keep_alive: Annotated[
        float, Option(metavar="SECONDS", help="How long an idle worker stays.")
    ] = 300,
    deadline: Annotated[
        float, Option(metavar="SECONDS", min=1, help="How long a request waits for its answer.")
    ] = 60,
    max_queue: Annotated[int, Option(min=1, help="Requests that one model holds at a time.")] = 256,
    max_batch: Annotated[int, Option(min=1, help="Rows in one call. 1 turns batching off.")] = 256,
    max_upload: Annotated[str, Option(metavar="SIZE", help="The largest file taken.")] = "32GiB",
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="For all workers. By default 3/4 of the machine's.")
    ] = None,
    context: options.Context = None,
    cache_tokens: Annotated[
        int | None,
        Option(min=1, help="Tokens that a model's requests hold together. At least one context."),
    ] = None,
    quantize: options.Quantize = None,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    search: options.Search = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the workers on this Ray cluster.")
    ] = None,
    max_replicas: Annotated[int, Option(min=1, help="Of one model, with --ray.")] = 8,
    replica_requests: Annotated[
        int, Option(min=1, help="With --ray, replicas are added until each has this many at once.")
    ] = 16,
) -> None:
    """Serve models over HTTP, with a page to manage them."""
    if not all(map(find_spec, _NEEDED)):
        raise LumoraError("the service needs more packages: pip install 'lumora[serve]'")
    if ray is not None and not find_spec("ray"):
        raise LumoraError("--ray needs more packages: pip install 'lumora[ray]'")
    if ray is not None and (ray.strip() in ("", "local") or "://" in ray):
        raise LumoraError(f"--ray takes a running cluster, as HOST:PORT or auto, not {ray!r}")
    from lumora.serve import server
    from lumora.serve.database import data_folder
    from lumora.serve.settings import Settings, default_memory

    chosen = {"context": context, "quantize": quantize, "cache_tokens": cache_tokens}
    settings = Settings(
        data=data_folder(data),
        host=host,
        port=port,
        api_key=api_key,
        admin_key=admin_key,
        origins=tuple(x.rstrip("/") for x in allow_origin or ()),
        price=price,
        keep_alive=keep_alive,
        deadline=deadline,
        most_queued=max_queue,
        most_batch=max_batch,
        most_upload_bytes=size("--max-upload", max_upload),
        memory=default_memory() if memory is None else size("--memory", memory),
        device=device,
        threads=threads,
        search=search,
        ray=ray,
        most_replicas=max_replicas,
        replica_requests=replica_requests,
        models=tuple(models or ()),
        model_options={name: x for name, x in chosen.items() if x is not None},
    )
    server.serve(settings)
