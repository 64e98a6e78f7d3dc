"""Converts text and conversations to token ids, and back."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lumora.errors import LumoraError
from lumora.models.checks import check_unicode
from lumora.models.text import streaming
from lumora.models.text.control_tokens import ControlTokens
from lumora.models.text.tokenizer_files import TokenizerFiles, read_tokenizer_files

if TYPE_CHECKING:
    from lumora.models.text.attribution import AttributedTemplate


class Tokenizer:
    """The tokenizer and the chat template in a checkpoint's folder.

    A loader that has them from elsewhere, such as a GGUF file, passes them as `files`.
    `backend_tokenizer` is the `tokenizers.Tokenizer` underneath, as in Transformers.
    """

    def __init__(self, folder: str | os.PathLike[str], files: TokenizerFiles | None = None) -> None:
        # A folder in memory is a subclass of `Path`, which `Path(folder)` would lose.
        self._path = folder if isinstance(folder, Path) else Path(folder)
        self._files = files or read_tokenizer_files(self._path)
        self.backend_tokenizer, self._special = self._files.tokenizer, self._files.special
        self._templates: dict[str, AttributedTemplate] = {}
        self.bos_id: int | None = self._special_id("bos_token")
        self.eos_id: int | None = self._special_id("eos_token")

    @property
    def has_chat_template(self) -> bool:
        return "default" in self._files.templates

    @property
    def chat_template(self) -> str:
        return self._files.templates["default"].text if self.has_chat_template else ""

    def encode(self, text: str) -> list[int]:
        """The ids of a raw prompt, after one BOS token if the model expects it.

        Text that spells a control token, such as `<|im_end|>`, is read as that token.
        """
        check_unicode("the prompt", text)
        has_bos = bool(self._files.leading_bos(text))
        return list(self.backend_tokenizer.encode(text, add_special_tokens=not has_bos).ids)

    def encode_plain(self, text: str) -> list[int]:
        """As `encode`, but text that spells a control token stays text."""
        return self._control.encode_plain(text).ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids of messages with a `role` and a `content`, up to where the assistant answers."""
        return self.encode_rendered(self.render(messages))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The text that the chat template makes. `variables` are extra template variables.

        The string remembers which control tokens the template wrote, for `encode_rendered`.
        """
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        given |= {"tools": tools, "documents": None}
        uses_tools = tools is not None and "tool_use" in self._files.templates
        template = self._template("tool_use" if uses_tools else "default")
        return template.render({**(variables or {}), **given})

    def encode_rendered(self, text: str) -> list[int]:
        """The ids of what `render` gave, in which only the template's control tokens count.

        No BOS token is added. In any other string, every control token is read.
        """
        return self._control.encode_rendered(text).ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these ids, without special tokens."""
        return str(self.backend_tokenizer.decode(list(ids)))

    def stream(
        self, ids: Iterable[int], *, stop: str | Sequence[str] = (), after: Sequence[int] = ()
    ) -> Iterator[str]:
        """Text as the ids arrive, in whole characters, and ending before any `stop` string.

        `after` holds the ids of the text that these continue, which decides on a leading space.
        """
        stops = [stop] if isinstance(stop, str) else list(stop)
        if "" in stops:
            raise LumoraError("a stop string is empty: give it some text, or leave it out")
        return streaming.stream(streaming.IncrementalDetokenizer(self.decode, after), ids, stops)

    @cached_property
    def _control(self) -> ControlTokens:
        return ControlTokens(self._files)

    def _template(self, name: str) -> AttributedTemplate:
        if name not in self._files.templates:
            raise LumoraError(
                f"{self._path} has no chat template: choose an instruction-tuned "
                "model, or give this one a plain prompt to continue"
            )
        if name not in self._templates:
            from lumora.models.text import attribution  # Plain prompts do not need Jinja.

            source, control = self._files.templates[name], self._control
            self._templates[name] = attribution.AttributedTemplate(source, control, self._special)
        return self._templates[name]

    def _special_id(self, role: str) -> int | None:
        text = self._special.get(role)
        return None if text is None else self.backend_tokenizer.token_to_id(text)
