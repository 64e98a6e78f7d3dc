"""The next-token loss of a frozen model with a LoRA adapter, as a function of the LoRA factors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.models.adapter import factor_names
from lumora.models.architectures import families
from lumora.models.layers.config import DecoderConfig
from lumora.models.layers.decoder import LowRank
from lumora.models.layers.kv_cache import Uncached


@dataclass(frozen=True, eq=False)
class Objective:
    """`modules` names the adapted projections, and `length` bounds the tokens in an example."""

    config: DecoderConfig
    weights: Mapping[str, NDArray[Any]]
    modules: Sequence[str]
    rank: int
    alpha: float
    length: int

    def initial(self, seed: int) -> dict[str, NDArray[np.float32]]:
        """As in PEFT: A is uniform and B is zero, so that training starts from the model itself."""
        random, shapes = np.random.default_rng(seed), self.config.projections()
        factors = {}
        for module in self.modules:
            (outputs, inputs), (a, b) = shapes[module], factor_names(module)
            uniform = random.uniform(-1, 1, (self.rank, inputs))
            factors[a] = (uniform * inputs**-0.5).astype(np.float32)
            factors[b] = np.zeros((outputs, self.rank), np.float32)
        return factors

    def dynamic(self, batch_size: int) -> dict[str, Any]:
        """One program serves every length, and every number of learned tokens."""
        learned = {0: lm.Dim("learned", max=batch_size * self.length, buckets=())}
        tokens = {1: lm.Dim("length", max=self.length, buckets=())}
        return {"tokens": tokens, "rows": learned, "positions": learned, "targets": learned}

    def loss(
        self,
        factors: Mapping[str, lm.Tensor],
        tokens: lm.Tensor,
        rows: lm.Tensor,
        positions: lm.Tensor,
        targets: lm.Tensor,
    ) -> lm.Tensor:
        """The mean cross-entropy of the learned tokens, in nats."""
        adapter = {}
        for module in self.modules:
            a, b = factor_names(module)
            adapter[module] = LowRank(factors[a], factors[b], self.alpha / self.rank)
        network = families.network(self.config, self.weights, self.length, adapter=adapter)
        hidden = lm.vmap(lambda row: network.hidden_states(row, Uncached(row.shape[0])))(tokens)
        # The LM head is the largest matrix, so it is applied only where a token is learned.
        logits = network.head(hidden[rows, positions])
        is_target = lm.arange(self.config.vocab_size, dtype=lm.int32) == targets[:, None]
        chosen = lm.sum(lm.where(is_target, logits, 0), axis=-1)
        return lm.mean(lm.logsumexp(logits, axis=-1) - chosen)
