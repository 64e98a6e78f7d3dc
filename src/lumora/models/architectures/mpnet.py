"""MPNet: RoBERTa with T5's relative attention bias, which all of its layers share."""

import numpy as np

import lumora as lm
from lumora.models.architectures.roberta import Roberta, RobertaConfig
from lumora.models.checkpoints.settings import Settings

# Half are for keys up to the query, and half for those after it. Transformers uses no other count.
_BUCKETS = 32


class MPNetConfig(RobertaConfig):
    def __init__(self, settings: Settings) -> None:
        # MPNet hard-codes a padding index of 1 for positions, whatever `pad_token_id` says.
        super().__init__(settings.with_defaults(vocab_size=30527).with_values(pad_token_id=1))
        settings.only("relative_attention_num_buckets", _BUCKETS)
        self.type_vocab_size = 0


class MPNet(Roberta):
    base_model_prefix = "mpnet"
    projections = "attention.attn.q", "attention.attn.k", "attention.attn.v"
    attention_output = "attention.attn.o", "attention.LayerNorm"

    def mask(self, ids: lm.Tensor, lengths: lm.Tensor) -> lm.Tensor:
        """The bias to add to the scores. Each head has a constant row of it, by distance."""
        name, heads = "encoder.relative_attention_bias.weight", self.config.num_attention_heads
        furthest = self.config.max_position_embeddings - 1
        buckets = np.array([_bucket(x) for x in range(-furthest, furthest + 1)], np.int32)
        by_distance = self.weight(self.prefix + name, _BUCKETS, heads).T[:, buckets]
        positions = lm.arange(ids.shape[1])
        bias = by_distance[:, positions - positions[:, None] + furthest]
        return lm.where(super().mask(ids, lengths), bias, -lm.inf)


def _bucket(distance: int) -> int:
    """T5's bucket for a key's offset from its query: one each below 8, then two per doubling."""
    size = abs(distance)
    bucket = size if size < 8 else min((size * size).bit_length() + 1, _BUCKETS // 2 - 1)
    return bucket + _BUCKETS // 2 if distance > 0 else bucket
