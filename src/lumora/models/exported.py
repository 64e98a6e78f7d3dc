"""Library models to a `.lumora` file, and back.

The library builds a model again from the file's config and named weights, so a file gains from
every later way of running it. The graph `main` shares those weights, and needs no library.
"""

import os
from typing import Any

import numpy as np

import lumora as lm
from lumora.formats import Archive, Exportable, save
from lumora.models.architectures.llama import Llama
from lumora.models.architectures.smolvlm import SmolVLM
from lumora.models.checkpoints.packed import KIND_NAMES, LAYOUT, PackedSource
from lumora.models.checkpoints.packed_weights import pack
from lumora.models.dispatch import load
from lumora.models.layers.decoder import Decoder
from lumora.models.layers.memory import Uncached
from lumora.models.model import Model
from lumora.models.one_program import OneProgram


def main_program(model: Model | OneProgram) -> Exportable:
    if isinstance(model, Model):
        return _logits(_for_text(model._network))
    ports = list(model._ports)
    inputs, outputs = ports[: len(model._typical)], ports[len(model._typical) :]
    return Exportable(model._exported(), model._typical, model._batch, inputs, outputs)


def export_model(model: Model | OneProgram, path: str | os.PathLike[str]) -> None:
    main = main_program(model)
    if isinstance(model, Model):
        network = _for_text(model._network)
        (weights, settings), defaults = pack(network), _options(network)
        tuned = [Exportable(*x) for x in model._programs().values()]
        if model._sight:
            model._sight.read_settings()
    else:
        weights, settings, defaults = model._weights.viewed, {}, model._defaults()
        tuned = (
            [] if main.compiled is model._program else [Exportable(model._program, model._typical)]
        )
    save(
        path,
        {"main": main},
        kind=KIND_NAMES[model._kind],
        files=model._source.side_files(),
        settings={"layout": LAYOUT, "defaults": defaults, **settings},
        weights=weights,
        tuned=tuned,
    )


def load_model(archive: Archive, **options: Any) -> Any:
    return load(PackedSource(archive), **options)


def _options(network: Decoder) -> dict[str, Any]:
    return {
        "context": network.context,
        "kv_cache": network.cache_dtype.name,
        "activations": network.activations.name,
    }


def _for_text(network: Decoder) -> Decoder:
    """The same weights. Images need the library."""
    kind = Llama if isinstance(network, SmolVLM) else type(network)
    return kind(network.config, network.weights, adapter=network.adapter, **_options(network))


def _logits(network: Decoder) -> Exportable:
    def logits(ids: lm.Tensor) -> lm.Tensor:
        return network.logits(ids, Uncached(ids.shape[0], network.cache_dtype))

    length = lm.Dim("length", max=network.context, buckets=())
    compiled = lm.compile(logits, dynamic={"ids": {0: length}}, device="reference")
    return Exportable(compiled, [np.zeros(min(network.context, 128), np.int32)], outputs=["logits"])
