"""How each kind of model is called, and example inputs for that."""

import inspect
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import torch

from lumora.models.importing.definition import NotImportableError
from lumora.models.importing.tracing.building import fix_positions
from lumora.models.kinds import (
    CLASSIFIER,
    ENCODER,
    LANGUAGE,
    MAX_CALL_ROWS,
    SPEECH,
    TEXT_CLASSIFIER,
    ModelKind,
)


class ModelCall:
    """`inputs` has an example of each input, and `dims` the name and bound of each dynamic size.

    Each such size is a prime that divides none of the model's own, so its axes can be told apart.
    """

    def __init__(self, model: Any, kind: ModelKind, image_size: tuple[int, int] | None) -> None:
        self.model, self._kind, self.limit = model, kind, fix_positions(model)
        self._parameters = inspect.signature(model.forward).parameters
        self.generates = kind in (LANGUAGE, SPEECH)
        self.gives_positions = self.generates and "position_ids" in self._parameters
        self.length, other = islice(_unused_primes(model), 2)
        self.dims: dict[int, tuple[str, int]] = {}
        if kind is CLASSIFIER:
            assert image_size
            self.dims[other] = "batch", MAX_CALL_ROWS
            self.inputs = {"pixels": torch.randn(other, 3, *image_size)}
            return
        if model.main_input_name != ("input_features" if kind is SPEECH else "input_ids"):
            raise NotImportableError(f"its input is {model.main_input_name}")
        self.vocab_size = model.get_input_embeddings().weight.shape[0]
        self.dims[self.length] = "length", self.limit
        if not self.generates:
            self.dims[other] = "batch", MAX_CALL_ROWS
            ids = self._ids(other, self.length)
            self.inputs = {"ids": ids, "lengths": torch.full((other,), self.length)}
            if kind is TEXT_CLASSIFIER:
                self.inputs["token_types"] = torch.zeros_like(ids)
            return
        self.inputs, config = {"ids": self._ids(1, self.length)}, model.config
        if kind is SPEECH:  # The convolutions halve the frames.
            frames = 2 * config.max_source_positions
            self.inputs["source"] = torch.randn(1, config.num_mel_bins, frames)
        elif getattr(config, "is_encoder_decoder", False):
            self.dims[other] = "source", self.limit
            self.inputs["source"] = self._ids(1, other)

    def __call__(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        if self._kind is CLASSIFIER:
            return self.model(pixel_values=inputs["pixels"], return_dict=True).logits
        ids = inputs["ids"]
        positions = torch.arange(ids.shape[1])[None]
        has_cache = self.generates or "use_cache" in self._parameters
        options: dict[str, Any] = {"use_cache": False} if has_cache else {}
        if "source" in inputs:
            options |= {self.model.main_input_name: inputs["source"], "decoder_input_ids": ids}
        elif self.generates:
            options |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            # Without these, some models take a cumulative sum of the mask, which mixes tokens.
            options |= {"position_ids": positions} if self.gives_positions else {}
        else:
            is_real = positions < inputs["lengths"][:, None]
            # A decoder that classifies finds its last token by the padding.
            padded = torch.where(is_real, ids, getattr(self.model.config, "pad_token_id", 0) or 0)
            options |= {"input_ids": padded, "attention_mask": is_real.long()}
            if "token_types" in inputs and getattr(self.model.config, "type_vocab_size", 0) > 1:
                options["token_type_ids"] = inputs["token_types"]
        outputs = self.model(**options, return_dict=True)
        return outputs.last_hidden_state if self._kind is ENCODER else outputs.logits

    def _ids(self, *shape: int) -> torch.Tensor:
        """Random ids from the middle of the vocabulary, since special tokens lie at its ends."""
        return torch.randint(self.vocab_size // 4, self.vocab_size // 2 + 1, shape)


def _unused_primes(model: Any) -> Iterator[int]:
    sizes = {size for x in model.state_dict().values() for size in x.shape if size}
    configs = (getattr(module, "config", None) for module in model.modules())
    settings = (item for config in configs if config is not None for item in vars(config).items())
    sizes |= {
        x for name, x in settings if type(x) is int and x and not name.endswith(("_id", "_index"))
    }
    for number in count(7):
        if all(number % x for x in range(2, number)) and all(size % number for size in sizes):
            yield number
