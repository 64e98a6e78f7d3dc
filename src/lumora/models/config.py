"""What a Llama checkpoint's config.json says, and the tensors that follow from it."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.models import rope
from lumora.models.settings import Settings
from lumora.models.weights import Weights

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Config:
    """Names and defaults are those of Transformers' `LlamaConfig`."""

    def __init__(self, settings: Settings) -> None:
        _check_architecture(settings)
        settings.only("hidden_act", "silu", "swish")
        settings.only("quantization_config", None)
        settings.only("sliding_window", None)
        settings.only("is_causal", True)
        self.vocab_size = settings.size("vocab_size")
        self.hidden_size = settings.size("hidden_size")
        self.intermediate_size = settings.size("intermediate_size")
        self.num_hidden_layers = settings.size("num_hidden_layers")
        self.num_attention_heads = heads = settings.size("num_attention_heads")
        self.num_key_value_heads = settings.size("num_key_value_heads", heads)
        self.head_dim = settings.size("head_dim", self.hidden_size // heads)
        self.max_position_embeddings = settings.size("max_position_embeddings", 2048)
        self.rms_norm_eps = settings.number("rms_norm_eps", 1e-6)
        self.attention_bias = settings.flag("attention_bias")
        self.mlp_bias = settings.flag("mlp_bias")
        self.tie_word_embeddings = settings.flag("tie_word_embeddings")
        grouped = heads % self.num_key_value_heads == 0
        settings.expect(grouped, "num_key_value_heads", f"a divisor of the {heads} attention heads")
        settings.expect(self.head_dim % 2 == 0, "head_dim", "even")
        self.rope_frequencies = rope.frequencies(settings, self.head_dim)

    def select(self, weights: Weights) -> dict[str, NDArray[Any]]:
        """The tensors that the model reads, each checked for its shape."""
        tensors = {name: weights.view(name, shape) for name, shape in self._body()}
        # A tied pair may be stored under either name, or under both.
        for name, twin in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)):
            borrowed = self.tie_word_embeddings and name not in weights and twin in weights
            shape = (self.vocab_size, self.hidden_size)
            tensors[name] = weights.view(twin if borrowed else name, shape)
        return tensors

    def projections(self) -> dict[str, tuple[int, ...]]:
        """The outputs and inputs of each matrix in the layers, by the name of its module."""
        return {name.removesuffix(".weight"): s for name, s in self._body() if len(s) == 2}

    def _body(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        hidden, inner = self.hidden_size, self.intermediate_size
        queries = self.num_attention_heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim
        projections = [
            ("self_attn.q_proj", queries, hidden, self.attention_bias),
            ("self_attn.k_proj", keys, hidden, self.attention_bias),
            ("self_attn.v_proj", keys, hidden, self.attention_bias),
            ("self_attn.o_proj", hidden, queries, self.attention_bias),
            ("mlp.gate_proj", inner, hidden, self.mlp_bias),
            ("mlp.up_proj", inner, hidden, self.mlp_bias),
            ("mlp.down_proj", hidden, inner, self.mlp_bias),
        ]
        for layer in range(self.num_hidden_layers):
            for norm in ("input_layernorm", "post_attention_layernorm"):
                yield f"model.layers.{layer}.{norm}.weight", (hidden,)
            for name, outputs, inputs, bias in projections:
                yield f"model.layers.{layer}.{name}.weight", (outputs, inputs)
                if bias:
                    yield f"model.layers.{layer}.{name}.bias", (outputs,)
        yield "model.norm.weight", (hidden,)


def _check_architecture(settings: Settings) -> None:
    kind, classes = settings.get("model_type"), settings.get("architectures", [])
    settings.expect(isinstance(kind, str), "model_type", 'a name such as "llama"')
    settings.expect(isinstance(classes, list), "architectures", "a list of names")
    # The first Llama checkpoints spell it LLaMAForCausalLM.
    if kind != "llama" or any(str(name).lower() != "llamaforcausallm" for name in classes):
        described = f"{kind} ({', '.join(map(str, classes))})" if classes else kind
        raise LumoraError(
            f"{settings.path}: the architecture {described} is not implemented: choose a model of "
            "the type llama (LlamaForCausalLM), such as HuggingFaceTB/SmolLM2-135M-Instruct"
        )
