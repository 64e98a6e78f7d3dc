"""Converts the vocabulary of an encoder's GGUF file back to the tokenizer that it was made from."""

import json

import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors
from tokenizers.models import Unigram, WordPiece

from lumora.models.checkpoints.settings import Settings, damaged
from lumora.models.gguf.end_tokens import CONTROL, NORMAL
from lumora.models.gguf.vocabulary import (
    KEY_PREFIX,
    added_tokens,
    byte_level_tokenizer,
    should_add,
    token_list,
)
from lumora.models.text.tokenizer_files import SENTENCEPIECE_SPACE

# The usual spellings of each special token, and each X whose `X_token_id` may hold its id.
# The spelling takes precedence, because many BERT checkpoints state ids that they never used.
_SPECIAL = {
    "cls": (("[CLS]", "<s>"), ("cls", "bos")),
    "sep": (("[SEP]", "</s>"), ("seperator", "eos")),  # The format spells it so.
    "unk": (("[UNK]", "<unk>"), ("unknown",)),
}


def read_encoder_vocabulary(metadata: Settings) -> dict[str, str]:
    """The texts of tokenizer.json and tokenizer_config.json."""
    kind = metadata.only(f"{KEY_PREFIX}model", "bert", "t5", "gpt2")
    tokens = token_list(metadata, "tokens", str)
    types = token_list(metadata, "token_type", int, [NORMAL] * len(tokens))
    if kind == "bert":
        tokens = [_word_piece(*pair) for pair in zip(tokens, types, strict=True)]
    ids = {token: i for i, token in enumerate(tokens)}

    def special(role: str) -> int:
        spellings, keys = _SPECIAL[role]
        found = [ids.get(x) for x in (spellings if kind == "bert" else spellings[::-1])]
        found += [metadata.get(f"{KEY_PREFIX}{key}_token_id") for key in keys]
        if not (valid := [i for i in found if type(i) is int and 0 <= i < len(tokens)]):
            raise damaged(metadata.path, f"its vocabulary has no {role} token")
        return valid[0]

    if kind == "bert":
        tokenizer = _wordpiece_tokenizer(metadata, ids, tokens[special("unk")])
    elif kind == "t5":
        tokenizer = _unigram_tokenizer(metadata, tokens, special("unk"))
    else:
        tokenizer, _ = byte_level_tokenizer(metadata, ids)
    tokenizer.add_tokens(added_tokens(tokens, types))
    sep, cls = ((tokens[i], i) for i in (special("sep"), special("cls")))
    template = processors.BertProcessing if kind == "bert" else processors.RobertaProcessing
    tokenizer.post_processor = template(sep, cls)
    settings = {"tokenizer_class": "TokenizersBackend", "cls_token": cls[0], "sep_token": sep[0]}
    inputs = {"model_input_names": ["input_ids", "token_type_ids"]}
    return {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(settings | inputs),
    }


def _word_piece(token: str, token_type: int) -> str:
    """The file marks the start of a word, where WordPiece marks a continuation with ##."""
    if token.startswith(SENTENCEPIECE_SPACE):
        return token[1:]
    is_bracketed = len(token) > 2 and token[0] + token[-1] == "[]"
    return token if token_type == CONTROL or is_bracketed else f"##{token}"


def _wordpiece_tokenizer(
    metadata: Settings, ids: dict[str, int], unknown: str
) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(WordPiece(ids, unk_token=unknown))
    # Older files do not say, but only a cased vocabulary has capitals.
    lowercase = metadata.flag(f"{KEY_PREFIX}normalizer.lowercase", default="A" not in ids)
    strip_accents = metadata.flag(f"{KEY_PREFIX}normalizer.strip_accents", default=lowercase)
    tokenizer.normalizer = normalizers.BertNormalizer(
        strip_accents=strip_accents, lowercase=lowercase
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def _unigram_tokenizer(metadata: Settings, tokens: list[str], unknown: int) -> tokenizers.Tokenizer:
    scores = token_list(metadata, "scores", float, [0.0] * len(tokens))
    tokenizer = tokenizers.Tokenizer(Unigram(list(zip(tokens, scores, strict=True)), unknown))
    if charsmap := metadata.integers(f"{KEY_PREFIX}precompiled_charsmap", "a list of bytes"):
        try:
            tokenizer.normalizer = normalizers.Precompiled(bytes(x % 256 for x in charsmap))
        except Exception as error:  # The library has no error class of its own.
            raise damaged(metadata.path, error) from error
    scheme = "always" if should_add(metadata, "space_prefix", True) else "never"
    words = pre_tokenizers.Metaspace(SENTENCEPIECE_SPACE, scheme)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), words])
    return tokenizer
