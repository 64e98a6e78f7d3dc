"""Builds the tokenizer of an older checkpoint, which has a vocabulary but no tokenizer.json."""

from collections.abc import Mapping
from pathlib import Path

import tokenizers
from tokenizers import decoders, pre_tokenizers, processors
from tokenizers.models import BPE, WordPiece

from lumora.models.checkpoints.settings import Settings, damaged, missing

_WORDPIECES, _BPE_TOKENS, _BPE_MERGES = "vocab.txt", "vocab.json", "merges.txt"
VOCABULARY_FILES = _WORDPIECES, _BPE_TOKENS, _BPE_MERGES
FILE_OF_CLASS = {"Bert": _WORDPIECES, "MPNet": _WORDPIECES, "Roberta": _BPE_TOKENS}


def read_vocabulary(
    folder: Path, class_name: str, special: Mapping[str, str]
) -> tokenizers.Tokenizer:
    """The pipeline of that Transformers class, without the steps that depend on its settings."""
    path = folder / FILE_OF_CLASS[class_name]
    is_wordpiece = path.name == _WORDPIECES
    ids = {x: i for i, x in enumerate(_lines(path))} if is_wordpiece else Settings.read(path).values
    required = ["cls_token", "sep_token"] + (["unk_token"] if is_wordpiece else [])
    for role in required:
        if special[role] not in ids:
            raise damaged(path, f"it lacks the {role} {special[role]}")
    if is_wordpiece:
        tokenizer = tokenizers.Tokenizer(WordPiece(ids, unk_token=special["unk_token"]))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
    else:
        tokenizer = _byte_level(ids, folder / _BPE_MERGES)
    sep, cls = ((special[role], ids[special[role]]) for role in ("sep_token", "cls_token"))
    template = processors.BertProcessing if class_name == "Bert" else processors.RobertaProcessing
    tokenizer.post_processor = template(sep, cls)
    return tokenizer


def _byte_level(ids: dict[str, int], path: Path) -> tokenizers.Tokenizer:
    lines = [line for line in _lines(path) if line and not line.startswith("#version")]
    merges = [(left, right) for left, _, right in (line.partition(" ") for line in lines)]
    try:
        tokenizer = tokenizers.Tokenizer(BPE(ids, merges))
    except Exception as error:  # The library has no error class of its own.
        raise damaged(path, error) from error
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _lines(path: Path) -> list[str]:
    """Not `str.splitlines`, which also splits at characters that are tokens, such as U+2028."""
    if not path.is_file():
        raise missing(path)
    try:
        lines = path.read_bytes().splitlines()
        return [line.decode("utf-8" if i else "utf-8-sig") for i, line in enumerate(lines)]
    except UnicodeDecodeError as error:
        raise damaged(path, error) from error
