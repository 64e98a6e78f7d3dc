"""From a model's name to a compiled model."""

import os

from lumora.errors import LumoraError
from lumora.models.checks import non_negative, whole_number
from lumora.models.config import Config
from lumora.models.llama import Llama
from lumora.models.model import Model
from lumora.models.settings import Settings
from lumora.models.source import Source
from lumora.models.weights import Weights

_DEFAULT_CONTEXT = 8192


def load(
    name_or_path: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
    context: int | None = None,
) -> Model:
    """Load and compile a model from a folder, or by its name on the Hugging Face Hub.

    `search` is the time for measuring kernels, in seconds. `context` is the most positions that
    the model attends to: by default the checkpoint's own limit, up to 8,192.
    """
    if quantize is not None:
        raise LumoraError(f"quantize={quantize!r} is not implemented: leave it out")
    if search is not None:
        search = non_negative("search", search) / 2  # Half for prompts, and half for decoding.
    source = Source(name_or_path)
    config = Config(Settings.read(source.folder / "config.json"))
    most = config.max_position_embeddings
    context = whole_number(
        "context", min(most, _DEFAULT_CONTEXT) if context is None else context, 1
    )
    if context > most:
        raise LumoraError(
            f"a context of {context} is more than the {most} positions that {source.name} "
            f"was made for: ask for {most} or fewer"
        )
    network = Llama(config, config.select(Weights(source.name, source.weight_files())), context)
    return Model(network, source.folder, context, device=device, threads=threads, search=search)
