"""A language model as one graph from ids to logits, which needs no engine and no cache."""

import numpy as np

import lumora as lm
from lumora import formats
from lumora.models.layers.decoder import Decoder
from lumora.models.layers.kv_cache import SourceKV, Uncached

_EXAMPLE_LENGTH = 128  # The prompt length that an exported graph is tuned for.


def uncached_graph(network: Decoder) -> "formats.Exportable":
    """It takes `ids`, and then the `source` if the model has an encoder."""

    def logits(ids: lm.Tensor) -> lm.Tensor:
        return network.logits(ids, Uncached(ids.shape[0], network.cache_dtype))

    def logits_after_source(ids: lm.Tensor, source: lm.Tensor) -> lm.Tensor:
        cache, encoded = Uncached(ids.shape[0], network.cache_dtype), network.encode(source)
        cache.source = SourceKV(lambda layer: [cache.rounded(x[:, None]) for x in encoded[layer]])
        return network.logits(ids, cache)

    dynamic = {"ids": {0: lm.Dim("length", max=network.context, buckets=())}}
    example = [np.zeros(min(network.context, _EXAMPLE_LENGTH), np.int32)]
    if (encoder := network.config.encoder) and encoder.features:
        example.append(np.zeros(encoder.features, np.float32))
    elif encoder:
        dynamic["source"] = {0: lm.Dim("source", max=encoder.positions, buckets=())}
        example.append(np.zeros(min(encoder.positions, _EXAMPLE_LENGTH), np.int32))
    compiled = lm.compile(
        logits_after_source if encoder else logits, dynamic=dynamic, device="reference"
    )
    return formats.Exportable(compiled, example, outputs=["logits"])
