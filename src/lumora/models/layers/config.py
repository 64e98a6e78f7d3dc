"""The base of every language model's config: its sizes, and the tensors that follow from them."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.models.checkpoints.weights import Weights

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# The values of `layer_types`.
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
Shapes = Iterator[tuple[str, tuple[int, ...]]]  # The name and shape of each tensor.
StateShapes = list[tuple[int, ...]]  # The arrays of one layer's recurrent state, for one sequence.


class KVShape(NamedTuple):
    """What one layer caches for each position."""

    kv_heads: int
    key_dim: int
    value_dim: int


NO_KV = KVShape(0, 0, 0)  # Of a layer that has no attention.


class EncoderConfig(NamedTuple):
    """The encoder of an encoder-decoder. Its input, the source, is token ids or audio features."""

    kv_shapes: list[KVShape]  # Of each cross-attention.
    positions: int  # The most that its output has.
    features: tuple[int, ...] | None  # The fixed shape of its input, or None for token ids.


class DecoderConfig:
    """What the engine needs to know of any language model.

    A subclass sets these fields from config.json, and lists its tensors in `body_shapes`.
    """

    embedding: ClassVar[str] = EMBEDDING
    takes_adapters: ClassVar[bool] = False

    model_type: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    tie_word_embeddings: bool
    windows: list[int | None]  # Each layer's sliding window, or None for full attention.
    encoder: EncoderConfig | None = None

    def kv_shapes(self) -> list[KVShape]:
        return [KVShape(self.num_key_value_heads, self.head_dim, self.head_dim)] * len(self.windows)

    def state_shapes(self) -> list[StateShapes]:
        """Each layer's recurrent state, which is empty if it has none."""
        return [[] for _ in self.windows]

    def body_shapes(self) -> Shapes:
        """Every tensor but the embedding and the head."""
        raise NotImplementedError

    def shapes(self) -> Shapes:
        """Every tensor, under the name that the network and `.lumora` files use."""
        yield from self.body_shapes()
        for name in (self.embedding, HEAD):
            yield name, (self.vocab_size, self.hidden_size)

    def checkpoint_name(self, weights: Weights, name: str) -> str:
        """What this checkpoint calls the tensor that the network calls `name`."""
        return name

    def read_tensor(self, weights: Weights, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """A tensor of the body. Override it where a checkpoint has another layout."""
        return weights.view(self.checkpoint_name(weights, name), shape)

    def select(self, weights: Weights) -> dict[str, NDArray[Any]]:
        """The tensors of `shapes` from a checkpoint, each checked for its shape."""
        body = {name: self.read_tensor(weights, name, shape) for name, shape in self.body_shapes()}
        embedding, head = (self.checkpoint_name(weights, x) for x in (self.embedding, HEAD))
        # Tied matrices may be stored under either name, or under both.
        if self.tie_word_embeddings and (embedding in weights) != (head in weights):
            embedding = head = embedding if embedding in weights else head
        views = {x: weights.view(x, (self.vocab_size, self.hidden_size)) for x in (embedding, head)}
        return body | {self.embedding: views[embedding], HEAD: views[head]}

    def projections(self) -> dict[str, tuple[int, ...]]:
        """The shape `(outputs, inputs)` of each matrix that an adapter may change, by module."""
        if not self.takes_adapters:
            raise LumoraError(
                f"LoRA adapters are not implemented for {self.model_type}: train one with PEFT, "
                "and merge it into the model with merge_and_unload"
            )
        return {name.removesuffix(".weight"): s for name, s in self.body_shapes() if len(s) == 2}

    def may_quantize(self, name: str) -> bool:
        return True

    def read_fraction(self, name: str) -> float:
        """How much of this tensor one token reads. One row of an embedding counts as nothing."""
        return 0.0 if name == self.embedding else 1.0


def linear_shapes(name: str, outputs: int, inputs: int, bias: bool = True) -> Shapes:
    yield f"{name}.weight", (outputs, inputs)
    if bias:
        yield f"{name}.bias", (outputs,)


def layer_norm_shapes(name: str, size: int) -> Shapes:
    yield f"{name}.weight", (size,)
    yield f"{name}.bias", (size,)
