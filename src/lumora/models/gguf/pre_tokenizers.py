"""How byte-level BPE splits text into words, by the name in a file's `tokenizer.ggml.pre`."""

from typing import NamedTuple

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_SUFFIX = r"'(?:[sStTmMdD]|[rR][eE]|[vV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
# llama.cpp knows the case of ASCII letters only, and takes the others for either.
_UPPER, _LOWER = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
_CASED = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"


class PreTokenizer(NamedTuple):
    """The patterns apply in order, and each splits the pieces that the one before produced."""

    patterns: list[str]
    ignore_merges: bool = False  # A word in the vocabulary is one token, whatever the merges say.
    adds_bos: bool = False  # Unless the file says otherwise.


def _words(digits: str) -> list[str]:
    return [rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{digits}|{_SIGNS}[\r\n]*|{_SPACES}"]


def _cased_words(suffix: str, digits: str) -> list[str]:
    return [rf"{_CASED}{suffix}|{digits}|{_SIGNS}[\r\n/]*|{_SPACES}"]


# As Qwen2's, but a combining mark counts as a letter.
_QWEN35 = "|".join(
    [_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES]
)
_LLAMA3 = PreTokenizer(_words(r"\p{N}{1,3}"), ignore_merges=True, adds_bos=True)
_BY_NAMES = {
    "default": PreTokenizer([r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"]),
    "gpt-2 phi-2 mpt olmo roberta-bpe": PreTokenizer([_GPT2]),
    "smollm starcoder refact command-r": PreTokenizer([r"\p{N}", _GPT2]),
    "llama-bpe llama3 llama-v3 falcon3 pixtral": _LLAMA3,
    "dbrx smaug-bpe": PreTokenizer(_words(r"\p{N}{1,3}")),
    "qwen2 deepseek-r1-qwen stablelm2": PreTokenizer(_words(r"\p{N}")),
    "qwen35": PreTokenizer([_QWEN35]),
    "tekken": PreTokenizer(_cased_words("", r"\p{N}"), ignore_merges=True, adds_bos=True),
    "gpt-4o": PreTokenizer(_cased_words(f"(?:{_SUFFIX})?", r"\p{N}{1,3}")),
    "deepseek-coder": PreTokenizer(
        [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+", r"\p{N}"]
    ),
}
PRE_TOKENIZERS = {name: kind for names, kind in _BY_NAMES.items() for name in names.split()}
