"""Tokenizing a dataset into examples: token ids, with a mask of those that the loss counts."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings
from lumora.models.finetuning.dataset import ChatExample, Dataset, Text, errors_at
from lumora.models.text.control_tokens import ControlTokens, EncodedText
from lumora.models.text.tokenizer import Tokenizer
from lumora.models.text.tokenizer_files import read_tokenizer_files

Warn = Callable[[str], object]


class TokenizedExample(NamedTuple):
    ids: NDArray[np.int32]
    is_learned: NDArray[np.bool_]


class EncodedDataset(NamedTuple):
    """The examples, and the numbers of the records that were truncated or left out."""

    kept: list[TokenizedExample]
    cut: list[int]
    skipped: list[int]


class ExampleEncoder:
    """Makes examples of at most `max_length` tokens, with the tokenizer in `folder`."""

    def __init__(self, folder: Path, vocab_size: int, max_length: int) -> None:
        self.files = files = read_tokenizer_files(folder)
        self._tokenizer, self._control = Tokenizer(folder, files), ControlTokens(files)
        self._vocab_size, self._max_length = vocab_size, max_length
        config_eos = Settings.read(folder / "config.json").integers("eos_token_id")
        self._eos = config_eos[:1] if self._tokenizer.eos_id is None else [self._tokenizer.eos_id]
        added = files.tokenizer.get_added_tokens_decoder()
        special = [i for i, token in added.items() if token.special]
        self._end_of_turn_ids = {*special, *config_eos, *self._eos}

    def encode_text(self, text: str, *, is_chat: bool) -> EncodedText:
        """A chat template's output, or else a document."""
        control = self._control
        return control.encode_rendered(text) if is_chat else control.encode_document(text)

    def encode_dataset(self, dataset: Dataset, warn: Warn) -> EncodedDataset:
        """All of the examples. Whatever part of the data is not trained on is passed to `warn`."""
        if dataset.is_document:
            return EncodedDataset(list(self._document_chunks(dataset)), [], [])
        encoded = self.examples(dataset.path, dataset.records, dataset.unit)
        limit = f"{self._max_length} tokens"
        cut = dataset.report(encoded.cut, f"cut to {limit}")
        reason = f"with nothing to learn in the first {limit}"
        skipped = dataset.report(encoded.skipped, f"left out, {reason}")
        for warning in dataset.warnings + cut + skipped + self.check_text(dataset, encoded):
            warn(warning)
        return encoded

    def examples(
        self, path: Path, records: Mapping[int, ChatExample | Text], unit: str = "line"
    ) -> EncodedDataset:
        encoded = EncodedDataset([], [], [])
        for number, record in records.items():
            with errors_at(path, number, unit):
                ids, learned = self._tokenize(record)
            # Nothing predicts the first token, and those after the last learned one have no effect.
            positions = [position for position in learned if 0 < position < self._max_length]
            if not positions:
                encoded.skipped.append(number)
                continue
            if max(learned) >= self._max_length:
                encoded.cut.append(number)
            kept = np.array(ids[: max(positions) + 1], np.int32)
            encoded.kept.append(TokenizedExample(kept, np.isin(np.arange(len(kept)), positions)))
        if not encoded.kept:
            raise LumoraError(
                f"no line of {path} has anything to learn in its first {self._max_length} tokens: "
                "add the assistant's answers or some text, or raise the maximum length"
            )
        return encoded

    def check_text(self, dataset: Dataset, encoded: EncodedDataset) -> list[str]:
        """Refuse messages that the chat template drops, and warn of text that it already wrote."""
        bos, eos = (self.files.special.get(role, "") for role in ("bos_token", "eos_token"))
        skipped, checked_roles, templated = set(encoded.skipped), set[tuple[str, bool]](), []
        for number, record in dataset.records.items():
            if isinstance(record, Text):
                text = (record.prompt + record.completion).removeprefix(bos).removesuffix(eos)
                if self._control.pattern.search(text):
                    templated.append(number)
            elif number not in skipped:
                with errors_at(dataset.path, number, dataset.unit):
                    self._check_roles(record, checked_roles)
        problem = 'with control tokens, which are learned as text: give chats as "messages"'
        return dataset.report(templated, problem)

    def _check_roles(self, chat: ChatExample, checked: set[tuple[str, bool]]) -> None:
        """Some templates drop an unknown role, or accept it only in the first message."""
        for i, message in enumerate(chat.messages):
            if message.role in ("user", "assistant") or (message.role, i == 0) in checked:
                continue
            checked.add((message.role, i == 0))
            messages = _template_messages(chat)
            text = self._tokenizer.render(messages, add_generation_prompt=False)
            messages[i]["content"] += " changed"
            if self._tokenizer.render(messages, add_generation_prompt=False) == text:
                raise LumoraError(
                    f"the model's chat template leaves out this {message.role} message: "
                    "move its text into a message of the user"
                )

    def _document_chunks(self, dataset: Dataset) -> Iterator[TokenizedExample]:
        """Consecutive examples in which each token is learned once, after one token of context."""
        stride = self._max_length - 1
        for number, record in dataset.records.items():
            with errors_at(dataset.path, number):
                ids, learned = self._tokenize(record)
            has_bos = bool(learned) and learned[0] > 0
            for start in range(1, len(ids), stride):
                context = ids[0] if has_bos else ids[start - 1]
                chunk = np.array([context, *ids[start : start + stride]], np.int32)
                yield TokenizedExample(chunk, np.arange(len(chunk)) > 0)

    def _tokenize(self, record: ChatExample | Text) -> tuple[list[int], list[int]]:
        """The ids, and the positions of those that are learned."""
        ids, learned = self._chat(record) if isinstance(record, ChatExample) else self._text(record)
        if max(ids, default=0) >= self._vocab_size:
            raise LumoraError(
                f"the token id {max(ids)} is outside the model's vocabulary: "
                "use the tokenizer that belongs to this model"
            )
        return ids, learned

    def _text(self, record: Text) -> tuple[list[int], list[int]]:
        if not record.completion.strip():
            return [], []
        ids, offsets = self.encode_text(record.prompt + record.completion, is_chat=False)
        in_completion = (i for i, (_, end) in enumerate(offsets) if end > len(record.prompt))
        first = next(in_completion, len(ids))
        ids = ids if ids[-1:] == self._eos else ids + self._eos
        return ids, list(range(first, len(ids)))

    def _chat(self, chat: ChatExample) -> tuple[list[int], list[int]]:
        # An assistant that speaks first answers nothing, and templates give it no prompt.
        later = enumerate(chat.messages[1:], 1)
        answers = [i for i, message in later if message.is_learned and message.content.strip()]
        if not answers:
            return [], []
        messages = _template_messages(chat)
        text = self._tokenizer.render(messages, add_generation_prompt=False)
        ids, offsets = self.encode_text(text, is_chat=True)
        (starts, ends), learned = np.array(offsets).reshape(-1, 2).T, []
        for i in answers:
            start, content_end, end = self._locate_answer(messages[: i + 1], text)
            for position in np.flatnonzero((ends > start) & (starts < end)).tolist():
                learned.append(position)
                if ids[position] in self._end_of_turn_ids and starts[position] >= content_end:
                    break
            if learned and learned[-1] >= self._max_length:
                break
        return ids, learned

    def _locate_answer(self, messages: list[dict[str, str]], text: str) -> tuple[int, int, int]:
        """Where in `text` the last message starts, where its content ends, and where it ends."""
        prompt = self._tokenizer.render(messages[:-1], add_generation_prompt=True)
        if not text.startswith(prompt):
            raise LumoraError(
                f"the chat template writes what precedes message {len(messages)} in another way "
                "once it is answered: give each answer a line of its own, with a weight of 0 on "
                'the answers before it, or give this line as "prompt" and "completion" strings'
            )
        answered = self._tokenizer.render(messages, add_generation_prompt=False)
        end = len(os.path.commonprefix([answered, text]))  # noqa: RUF071  (These are not paths.)
        content = messages[-1]["content"].strip()
        found = text.find(content, len(prompt), end)
        return len(prompt), len(prompt) if found < 0 else found + len(content), end


def _template_messages(chat: ChatExample) -> list[dict[str, str]]:
    return [{"role": x.role, "content": x.content} for x in chat.messages]
