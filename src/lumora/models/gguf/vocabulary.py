"""Converts a GGUF file's vocabulary to a tokenizer that gives the same ids as llama.cpp."""

from collections.abc import Mapping
from typing import Any, TypedDict

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from lumora.models.checkpoints.settings import Settings, damaged
from lumora.models.gguf import end_tokens
from lumora.models.gguf.end_tokens import CONTROL, NORMAL, UNKNOWN, USER_DEFINED
from lumora.models.gguf.pre_tokenizers import PRE_TOKENIZERS
from lumora.models.text.tokenizer_files import SENTENCEPIECE_SPACE, sentencepiece_decoder

KEY_PREFIX = "tokenizer.ggml."
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


class GgufVocabulary(TypedDict):
    tokenizer: str  # What a tokenizer.json would hold. Empty if the file has no vocabulary.
    special: dict[str, str]
    end_ids: list[int]


def read_vocabulary(metadata: Settings) -> GgufVocabulary:
    kind = metadata.only(f"{KEY_PREFIX}model", "none", "no_vocab", "gpt2", "llama")
    if kind in ("none", "no_vocab"):
        return {"tokenizer": "", "special": {}, "end_ids": []}
    tokens = token_list(metadata, "tokens", str)
    types = token_list(metadata, "token_type", int, [NORMAL] * len(tokens))
    ids = {token: i for i, token in enumerate(tokens)}
    if kind == "gpt2":
        tokenizer, adds_bos = byte_level_tokenizer(metadata, ids)
        roles = {}
    else:
        scores = token_list(metadata, "scores", float, [0.0] * len(tokens))
        tokenizer, adds_bos = _sentencepiece(metadata, ids, scores), True
        roles = {"unknown": 0, "bos": 1, "eos": 2}
    for role in (*_ROLES.values(), *end_tokens.ROLES):
        given = metadata.get(f"{KEY_PREFIX}{role}_token_id", roles.pop(role, None))
        if type(given) is int and 0 <= given < len(tokens):  # Some converters write -1 for none.
            roles[role] = given

    ends, types = end_tokens.find_end_tokens(tokens, types, roles)
    # Ollama's converter lists all of a model's end tokens under a key of its own.
    ends |= {i for i in metadata.integers(f"{KEY_PREFIX}eos_token_ids") if 0 <= i < len(tokens)}
    tokenizer.add_tokens(added_tokens(tokens, types))
    usual = {"bos": adds_bos, "eos": False}  # Whether each is added, unless the file says.
    added = {
        x: roles[x] for x in usual if x in roles and should_add(metadata, f"{x}_token", usual[x])
    }
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[x for x in ("bos", "$A", "eos") if x == "$A" or x in added],
        special_tokens=[{"id": x, "ids": [i], "tokens": [tokens[i]]} for x, i in added.items()],
    )
    return {
        "tokenizer": tokenizer.to_str(),
        "special": {name: tokens[roles[x]] for name, x in _ROLES.items() if x in roles},
        "end_ids": sorted(ends),
    }


def added_tokens(tokens: list[str], types: list[int]) -> list[AddedToken]:
    """The tokens that are matched whole, before a text is split into words."""
    return [
        AddedToken(token, special=token_type != USER_DEFINED, normalized=False)
        for token, token_type in zip(tokens, types, strict=True)
        if token and token_type in (UNKNOWN, CONTROL, USER_DEFINED)
    ]


def byte_level_tokenizer(
    metadata: Settings, ids: dict[str, int]
) -> tuple[tokenizers.Tokenizer, bool]:
    """The tokenizer, and whether its kind adds a BOS token by default."""
    words = PRE_TOKENIZERS[metadata.only(f"{KEY_PREFIX}pre", *PRE_TOKENIZERS)]
    merges = [_pair(merge) for merge in token_list(metadata, "merges", str)]
    try:
        tokenizer = tokenizers.Tokenizer(BPE(ids, merges, ignore_merges=words.ignore_merges))
    except Exception as error:  # The library has no error class of its own.
        raise damaged(metadata.path, error) from error
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in words.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, words.adds_bos


def _pair(merge: str) -> tuple[str, str]:
    """Splits "left right". The left token may itself start with a space."""
    left, _, right = merge[1:].partition(" ")
    return merge[:1] + left, right


def _sentencepiece(
    metadata: Settings, ids: dict[str, int], scores: list[float]
) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(BPE(ids, _merges(ids, scores), byte_fallback=True))
    steps: list[Any] = [normalizers.Replace(" ", SENTENCEPIECE_SPACE)]
    if adds_space := should_add(metadata, "space_prefix", True):
        steps.append(normalizers.Prepend(SENTENCEPIECE_SPACE))  # Also after each special token.
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = sentencepiece_decoder(strips_space=adds_space)
    return tokenizer


def _merges(ids: Mapping[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """BPE merges that act as SentencePiece does: it joins the pair with the best-scoring token.

    Among equals it takes the leftmost. A run of spaces then grows from its start, as it does
    here because longer left halves come first.
    """
    pairs = [
        (-scores[i], -split, token[:split], token[split:])
        for token, i in ids.items()
        for split in range(1, len(token))
        if token[:split] in ids and token[split:] in ids
    ]
    return [(left, right) for _, _, left, right in sorted(pairs)]


def should_add(metadata: Settings, what: str, default: bool) -> bool:
    """Whether the file asks for `what` to be added to a text."""
    return bool(metadata.only(f"{KEY_PREFIX}add_{what}", default, not default))


def token_list(
    metadata: Settings, name: str, kind: type, default: list[Any] | None = None
) -> list[Any]:
    """With a `default`, the list must be as long as that: one entry for each token."""
    values = metadata.get(KEY_PREFIX + name, default)
    is_list = isinstance(values, list) and all(type(x) is kind for x in values)
    is_whole = is_list and (default is None or len(values) == len(default))
    metadata.expect(is_whole, KEY_PREFIX + name, "a list that covers the vocabulary")
    return list(values)
