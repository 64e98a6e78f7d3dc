"""BERT: post-norm blocks of bidirectional attention and an MLP."""

import lumora as lm
from lumora import nn
from lumora.models.checkpoints.settings import Settings
from lumora.models.layers.activations import ACTIVATIONS, TANH_GELUS
from lumora.models.layers.named_layers import NamedLayers

_OLDER_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


class BertConfig:
    """Names and defaults are those of Transformers."""

    def __init__(self, settings: Settings) -> None:
        settings.only("position_embedding_type", "absolute")
        settings.refuse("is_decoder", "is_causal", "auto_map", "pruned_heads")
        settings.refuse("per_layer_config", "quantization_config")
        self.activation = ACTIVATIONS[settings.only("hidden_act", "gelu", *TANH_GELUS, "relu")]
        self.vocab_size = settings.size("vocab_size", 30522)
        self.type_vocab_size = settings.size("type_vocab_size", 2)
        self.hidden_size = settings.size("hidden_size", 768)
        self.intermediate_size = settings.size("intermediate_size", 3072)
        self.num_hidden_layers = settings.count("num_hidden_layers", 12)
        self.num_attention_heads = settings.size("num_attention_heads", 12)
        self.max_position_embeddings = settings.size("max_position_embeddings", 512)
        self.layer_norm_eps = settings.number("layer_norm_eps", 1e-12)
        divides = self.hidden_size % self.num_attention_heads == 0
        settings.expect(divides, "num_attention_heads", "a divisor of hidden_size")


class Bert(NamedLayers):
    config: BertConfig
    older_names = _OLDER_NAMES

    def embeddings(self, ids: lm.Tensor, name: str) -> lm.Tensor:
        config = self.config

        def table(kind: str, rows: int) -> lm.Tensor:
            return self.weight(f"{name}.{kind}_embeddings.weight", rows, config.hidden_size)

        x = table("word", config.vocab_size)[ids] + table("token_type", config.type_vocab_size)[0]
        x = x + table("position", config.max_position_embeddings)[: ids.shape[1]]
        return self.layer_norm(x, f"{name}.LayerNorm", config.layer_norm_eps)

    def attention(self, x: lm.Tensor, mask: lm.Tensor, name: str) -> lm.Tensor:
        hidden, heads = self.config.hidden_size, self.config.num_attention_heads
        q, k, v = (self.linear(x, f"{name}.{part}", hidden) for part in ("query", "key", "value"))
        return nn.multi_head_attention(q, k, v, heads, mask=mask, check_empty_rows=False)

    def output(self, residual: lm.Tensor, x: lm.Tensor, name: str) -> lm.Tensor:
        """The end of either half of a block: project, add the residual and normalise."""
        x = residual + self.linear(x, f"{name}.dense", self.config.hidden_size)
        return self.layer_norm(x, f"{name}.LayerNorm", self.config.layer_norm_eps)

    def block(self, x: lm.Tensor, mask: lm.Tensor, name: str) -> lm.Tensor:
        y = self.attention(x, mask, f"{name}.attention.self")
        x = self.output(x, y, f"{name}.attention.output")
        y = self.linear(x, f"{name}.intermediate.dense", self.config.intermediate_size)
        return self.output(x, self.config.activation(y), f"{name}.output")

    def __call__(self, ids: lm.Tensor, lengths: lm.Tensor) -> lm.Tensor:
        """`[batch, length, hidden]`, for rows of ids that are padded after their `lengths`."""
        prefix = "bert." if "bert.embeddings.word_embeddings.weight" in self.weights else ""
        x = self.embeddings(ids, f"{prefix}embeddings")
        mask = lm.arange(ids.shape[1]) < lengths[:, None, None, None]
        for layer in range(self.config.num_hidden_layers):
            x = self.block(x, mask, f"{prefix}encoder.layer.{layer}")
        return x
