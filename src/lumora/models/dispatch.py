"""`load`: a checkpoint of any kind, as the object that does its job."""

import os

from lumora.errors import LumoraError
from lumora.models import kinds
from lumora.models.classifier import Classifier
from lumora.models.diffusion import Diffusion
from lumora.models.encoder import Encoder
from lumora.models.loading import load_language_model
from lumora.models.model import Model

_CLASSES: dict[kinds.Kind, type[Encoder | Classifier | Diffusion]] = {
    kinds.ENCODER: Encoder,
    kinds.CLASSIFIER: Classifier,
    kinds.DIFFUSION: Diffusion,
}


def load(
    name_or_path: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
    context: int | None = None,
    kv_cache: str | None = None,
    activations: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    cache_tokens: int | None = None,
) -> Model | Encoder | Classifier | Diffusion:
    """Load and compile a model of the kind that its checkpoint says.

    `device`, `threads` and `search` apply to every kind. The other settings are those of
    `load_language_model`, and are refused for the rest.
    """
    try:
        return load_language_model(
            name_or_path,
            quantize=quantize,
            device=device,
            threads=threads,
            search=search,
            context=context,
            kv_cache=kv_cache,
            activations=activations,
            adapter=adapter,
            cache_tokens=cache_tokens,
        )
    except kinds.WrongKindError as error:
        source, kind = error.source, error.kind
    narrowed = None if activations == "float32" else activations
    unused = dict(
        quantize=quantize, context=context, kv_cache=kv_cache, activations=narrowed, adapter=adapter
    )
    unused["cache_tokens"] = cache_tokens
    if given := [name for name, value in unused.items() if value is not None]:
        raise LumoraError(
            f"{source.name} is {kind.noun}, and only language models take {' or '.join(given)}: "
            "leave that out"
        )
    return _CLASSES[kind](source, device=device, threads=threads, search=search)
