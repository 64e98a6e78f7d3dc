"""How byte-level BPE cuts text into words, by the name that a GGUF file gives its pre-tokenizer."""

from typing import NamedTuple

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_SUFFIX = r"'(?:[sStTmMdD]|[rR][eE]|[vV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
# llama.cpp knows the case of ASCII letters only, and takes the others for either.
_UPPER, _LOWER = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
_CASED = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"


class Splitting(NamedTuple):
    """Each pattern in turn cuts out its matches from the pieces that the one before has left."""

    patterns: list[str]
    whole_words: bool = False  # A word in the vocabulary is one token, whatever the merges say.
    adds_bos: bool = False  # Unless the file says otherwise.


def _words(digits: str) -> list[str]:
    return [rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{digits}|{_SIGNS}[\r\n]*|{_SPACES}"]


def _cased_words(suffix: str, digits: str) -> list[str]:
    return [rf"{_CASED}{suffix}|{digits}|{_SIGNS}[\r\n/]*|{_SPACES}"]


_KINDS = {
    "default": Splitting([r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"]),
    "gpt-2 phi-2 mpt olmo": Splitting([_GPT2]),
    "smollm starcoder refact command-r": Splitting([r"\p{N}", _GPT2]),
    "llama-bpe llama3 llama-v3 falcon3 pixtral": Splitting(_words(r"\p{N}{1,3}"), True, True),
    "dbrx smaug-bpe": Splitting(_words(r"\p{N}{1,3}")),
    "qwen2 deepseek-r1-qwen stablelm2": Splitting(_words(r"\p{N}")),
    "tekken": Splitting(_cased_words("", r"\p{N}"), True, True),
    "gpt-4o": Splitting(_cased_words(f"(?:{_SUFFIX})?", r"\p{N}{1,3}")),
    "deepseek-coder": Splitting(
        [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+", r"\p{N}"]
    ),
}
SPLITTINGS = {name: kind for names, kind in _KINDS.items() for name in names.split()}
