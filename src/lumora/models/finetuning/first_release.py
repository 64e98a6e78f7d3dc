"""Reading data as the first release did, for resuming a run that it began.

That release ignored "system" and all other extra keys, and read control tokens in the data. A run
whose examples changed halfway would have trained on neither set, and its held-out losses before
and after could not be compared.
"""

from pathlib import Path
from typing import Any

from lumora.errors import LumoraError
from lumora.models.finetuning.dataset import Dataset, errors_at
from lumora.models.finetuning.examples import EncodedDataset, ExampleEncoder
from lumora.models.finetuning.json_records import json_lines
from lumora.models.finetuning.reading import open_lines
from lumora.models.finetuning.record_formats import parse_record
from lumora.models.text.control_tokens import EncodedText
from lumora.models.text.tokenizer_files import read_tokenizer

_EXPLANATION = (
    "An earlier Lumora began this run, and it goes on with the examples that it began with. "
    "To train on the data as it is read now, start again in another folder"
)


def read_dataset(path: Path) -> Dataset:
    dataset, changed = Dataset(path, {}, "line", []), []
    with open_lines(path) as lines:
        for number, value in json_lines(path, lines):
            with errors_at(path, number):
                dataset.records[number] = parse_record(_without_extra_keys(value)).record
            try:
                if parse_record(value).record != dataset.records[number]:
                    changed.append(number)
            except LumoraError:
                changed.append(number)
    problem = 'trained on without "system" or another key that was ignored'
    dataset.warnings.extend(f"{x}. {_EXPLANATION}" for x in dataset.report(changed, problem))
    return dataset


def _without_extra_keys(value: Any) -> Any:
    for keys in (("messages",), ("prompt", "completion"), ("text",)):
        if isinstance(value, dict) and all(value.get(key) is not None for key in keys):
            return {key: _without_extra_message_keys(value[key]) for key in keys}
    return value


def _without_extra_message_keys(messages: Any) -> Any:
    if not isinstance(messages, list) or not all(isinstance(x, dict) for x in messages):
        return messages
    return [{key: x.get(key) for key in ("role", "content", "weight")} for x in messages]


class FirstReleaseEncoder(ExampleEncoder):
    """Encodes with the unmodified tokenizer.json, which reads every control token in the text."""

    def __init__(self, folder: Path, vocab_size: int, max_length: int) -> None:
        super().__init__(folder, vocab_size, max_length)
        self._current = ExampleEncoder(folder, vocab_size, max_length)
        self._unmodified = read_tokenizer(folder / "tokenizer.json")

    def check_text(self, dataset: Dataset, encoded: EncodedDataset) -> list[str]:
        """The run began without today's checks. Only warn if today's tokens would differ."""
        try:
            current = self._current.examples(dataset.path, dataset.records).kept
        except LumoraError:
            current = []
        if [x.ids.tobytes() for x in current] == [x.ids.tobytes() for x in encoded.kept]:
            return []
        return [
            f"{dataset.path}: its text is tokenized as it was then, when text that spelled a "
            f"control token became that token. {_EXPLANATION}"
        ]

    def encode_text(self, text: str, *, is_chat: bool) -> EncodedText:
        has_bos = is_chat or bool(self.files.leading_bos(text))  # A template writes its own.
        encoding = self._unmodified.encode(str(text), add_special_tokens=not has_bos)
        return EncodedText(encoding.ids, encoding.offsets)
