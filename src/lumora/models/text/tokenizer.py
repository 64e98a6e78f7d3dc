"""Text and conversations to token ids, and back."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings, damaged, missing
from lumora.models.text import streaming

if TYPE_CHECKING:
    from lumora.models.text.template import ChatTemplate

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token")


class Tokenizer:
    """The tokenizer and the chat template in a checkpoint's folder."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        folder = folder if isinstance(folder, Path) else Path(folder)
        tokenizer = _read_tokenizer(folder / "tokenizer.json")
        settings = Settings.read(folder / "tokenizer_config.json", optional=True)
        older = Settings.read(folder / "special_tokens_map.json", optional=True)
        special = _special_tokens(older) | _special_tokens(settings)
        self._assemble(folder, tokenizer, special, *_find_template(settings))

    def _assemble(
        self,
        model: Path,
        tokenizer: tokenizers.Tokenizer,
        special: dict[str, str],
        template: str,
        template_path: Path,
    ) -> None:
        self._model, self._tokenizer, self._special = model, tokenizer, special
        self._template_text, self._template_path = template, template_path
        self.bos_id: int | None = self._special_id("bos_token")
        self.eos_id: int | None = self._special_id("eos_token")

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template_text)

    @property
    def chat_template(self) -> str:
        return self._template_text

    def encode(self, text: str) -> list[int]:
        """The ids of plain text, after one BOS token if the model expects it."""
        return list(self._encode_plain(text).ids)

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
        """The text that the chat template makes. `variables` are further ones for it to read."""
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        given |= {"tools": tools, "documents": None, **self._special}
        return self._template.render({**(variables or {}), **given})

    def encode_rendered(self, text: str) -> list[int]:
        """The template has written every special token that the model expects, BOS included."""
        return list(self._encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these ids, without special tokens."""
        return str(self._tokenizer.decode(list(ids)))

    def stream(
        self, ids: Iterable[int], *, stop: str | Sequence[str] = (), after: Sequence[int] = ()
    ) -> Iterator[str]:
        """Text as the ids arrive, in whole characters, and ending before any `stop` string.

        `after` holds the ids of the text that these continue, which decides on a leading space.
        """
        stops = [stop] if isinstance(stop, str) else list(stop)
        if "" in stops:
            raise LumoraError("a stop string is empty: give it some text, or leave it out")
        return streaming.stream(streaming.Characters(self.decode, after), ids, stops)

    @cached_property
    def _template(self) -> ChatTemplate:
        from lumora.models.text.template import ChatTemplate  # Plain prompts do without Jinja.

        if not self._template_text:
            raise LumoraError(
                f"{self._model} has no chat template: choose an instruction-tuned "
                "model, or give this one a plain prompt to continue"
            )
        return ChatTemplate(self._template_text, self._template_path)

    def _encode_plain(self, text: str) -> tokenizers.Encoding:
        spelled = self.bos_id is not None and text.startswith(self._special["bos_token"])
        return self._encode(text, add_special_tokens=not spelled)

    def _encode(self, text: str, *, add_special_tokens: bool) -> tokenizers.Encoding:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise LumoraError("the prompt is not valid UTF-8: convert it, as with iconv") from error
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _special_id(self, role: str) -> int | None:
        return self._tokenizer.token_to_id(self._special[role]) if role in self._special else None


def _read_tokenizer(path: Path) -> tokenizers.Tokenizer:
    if not path.is_file():
        raise missing(path)
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(path.read_bytes())
    except Exception as error:  # The library has no error class of its own.
        raise damaged(path, error) from error
    # Settings left over from training would cut or pad a prompt without a word.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _special_tokens(settings: Settings) -> dict[str, str]:
    tokens: dict[str, Any] = {}
    for role in _ROLES:
        if (token := settings.get(role)) is not None:
            tokens[role] = token.get("content") if isinstance(token, dict) else token
            settings.expect(isinstance(tokens[role], str), role, "a token's text")
    return tokens


def _find_template(settings: Settings) -> tuple[str, Path]:
    """The chat template, empty if there is none, and the file that holds it."""
    path = settings.path.with_name("chat_template.jinja")
    if path.is_file():
        try:
            return path.read_bytes().decode("utf-8-sig"), path
        except UnicodeDecodeError as error:
            raise damaged(path, error) from error
    text = settings.get("chat_template", "")
    if isinstance(text, list):
        defaults = (x for x in text if isinstance(x, dict) and x.get("name") == "default")
        text = next(defaults, {}).get("template")
    settings.expect(isinstance(text, str), "chat_template", 'text, or a list with a "default"')
    return text, settings.path
