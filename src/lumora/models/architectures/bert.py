"""BERT: post-norm blocks of bidirectional attention and an MLP."""

import lumora as lm
from lumora import nn
from lumora.models.checkpoints.settings import Settings
from lumora.models.labels import read_labels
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
        self._settings = settings
        divides = self.hidden_size % self.num_attention_heads == 0
        settings.expect(divides, "num_attention_heads", "a divisor of hidden_size")

    @property
    def num_labels(self) -> int:
        return len(read_labels(self._settings))


class Bert(NamedLayers):
    """A variant, such as RoBERTa, overrides the methods and tensor names in which it differs."""

    config: BertConfig
    older_names = _OLDER_NAMES
    base_model_prefix, layers = "bert", "encoder.layer"
    projections = "attention.self.query", "attention.self.key", "attention.self.value"
    attention_output = "attention.output.dense", "attention.output.LayerNorm"
    intermediate = "intermediate.dense"
    mlp_output = "output.dense", "output.LayerNorm"

    @property
    def prefix(self) -> str:
        """A checkpoint with a head has the body's tensors under the model's name."""
        prefix = f"{self.base_model_prefix}."
        return prefix if f"{prefix}embeddings.word_embeddings.weight" in self.weights else ""

    def table(self, kind: str, rows: int) -> lm.Tensor:
        name = f"{self.prefix}embeddings.{kind}_embeddings.weight"
        return self.weight(name, rows, self.config.hidden_size)

    def position_embeddings(self, ids: lm.Tensor) -> lm.Tensor:
        return self.table("position", self.config.max_position_embeddings)[: ids.shape[1]]

    def embeddings(self, ids: lm.Tensor, token_types: lm.Tensor | None) -> lm.Tensor:
        config = self.config
        x = self.table("word", config.vocab_size)[ids]
        if types := config.type_vocab_size:
            has_types = token_types is not None and types > 1
            x = x + self.table("token_type", types)[token_types if has_types else 0]
        x = x + self.position_embeddings(ids)
        return self.layer_norm(x, f"{self.prefix}embeddings.LayerNorm", config.layer_norm_eps)

    def mask(self, ids: lm.Tensor, lengths: lm.Tensor) -> lm.Tensor:
        """It broadcasts to `[batch, heads, queries, keys]`."""
        return lm.arange(ids.shape[1]) < lengths[:, None, None, None]

    def block(self, rows: lm.Tensor, x: lm.Tensor, mask: lm.Tensor, name: str) -> lm.Tensor:
        """The block's results for `rows`, which are some or all of the tokens `x`."""
        config = self.config

        def output(residual: lm.Tensor, y: lm.Tensor, dense: str, norm: str) -> lm.Tensor:
            y = residual + self.linear(y, f"{name}.{dense}", config.hidden_size)
            return self.layer_norm(y, f"{name}.{norm}", config.layer_norm_eps)

        q, k, v = (
            self.linear(y, f"{name}.{part}", config.hidden_size)
            for y, part in zip((rows, x, x), self.projections, strict=True)
        )
        heads = config.num_attention_heads
        y = nn.multi_head_attention(q, k, v, heads, mask=mask, check_empty_rows=False)
        rows = output(rows, y, *self.attention_output)
        y = self.linear(rows, f"{name}.{self.intermediate}", config.intermediate_size)
        return output(rows, config.activation(y), *self.mlp_output)

    def encode(
        self, ids: lm.Tensor, lengths: lm.Tensor, token_types: lm.Tensor | None, first_only: bool
    ) -> lm.Tensor:
        """With `first_only`, the last block computes only the first token of each row."""
        x, mask = self.embeddings(ids, token_types), self.mask(ids, lengths)
        for layer in range(count := self.config.num_hidden_layers):
            rows = x
            if first_only and layer == count - 1:
                rows, mask = x[:, :1], mask[:, :, :1]
            x = self.block(rows, x, mask, f"{self.prefix}{self.layers}.{layer}")
        return x

    def head(self, x: lm.Tensor) -> lm.Tensor:
        """From the first token's vector to the logits of a `...ForSequenceClassification`."""
        x = lm.tanh(self.linear(x, f"{self.prefix}pooler.dense", self.config.hidden_size))
        return self.linear(x, "classifier", self.config.num_labels)

    def classify(self, ids: lm.Tensor, lengths: lm.Tensor, token_types: lm.Tensor) -> lm.Tensor:
        """`[batch, labels]`."""
        return self.head(self.encode(ids, lengths, token_types, first_only=True)[:, 0])

    def __call__(self, ids: lm.Tensor, lengths: lm.Tensor) -> lm.Tensor:
        """`[batch, length, hidden]`, for rows of ids that are padded after their `lengths`."""
        return self.encode(ids, lengths, None, first_only=False)
