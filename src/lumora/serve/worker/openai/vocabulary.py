"""What the OpenAI API needs to know about a model's tokens. Each part is computed on first use."""

from functools import cached_property
from typing import Any

from llguidance import LLTokenizer

from lumora.models import Model
from lumora.serve.worker.openai.output_parser import END_THINK, THINK
from lumora.serve.worker.openai.tool_formats import ToolCallFormat, detect_format


class ModelVocabulary:
    def __init__(self, model: Model) -> None:
        self.model, self._tokenizer = model, model.tokenizer._tokenizer

    @cached_property
    def tool_call_format(self) -> ToolCallFormat:
        end_tokens = [self._tokenizer.id_to_token(token) for token in self.model.eos_ids]
        return detect_format(self.model.tokenizer, list(filter(None, end_tokens)))

    @cached_property
    def grammar_tokenizer(self) -> LLTokenizer:
        size = max(self.model.vocab_size, self._tokenizer.get_vocab_size())
        return LLTokenizer(self._tokenizer.to_str(), size, sorted(self.model.eos_ids) or None)

    def decode(self, ids: list[int]) -> str:
        """Skip special tokens, except those that delimit reasoning or tool calls."""
        visible = [token for token in ids if token not in self._hidden_tokens]
        return str(self._tokenizer.decode(visible, skip_special_tokens=False))

    def logprob_entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = self.grammar_tokenizer.decode_bytes([token])
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": logprob, "bytes": list(data)}

    @cached_property
    def _hidden_tokens(self) -> frozenset[int]:
        kept = " ".join((THINK, END_THINK, self.tool_call_format.delimiters))
        added = self._tokenizer.get_added_tokens_decoder().items()
        return frozenset(i for i, token in added if token.special and token.content not in kept)
