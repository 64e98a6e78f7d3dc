"""Identifies control tokens, and encodes text that merely spells one as plain text."""

import re
import secrets
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import tokenizers
from tokenizers import Regex, pre_tokenizers

from lumora.models.checks import check_unicode
from lumora.models.text.tokenizer_files import TokenizerFiles, changed_token, without_added_tokens

TextSpan = tuple[int, int]  # The start and the end of some characters in a text.

ROLES = ("system", "developer", "user", "assistant", "model", "tool", "function", "ipython")
# A word between brackets of any kind, such as <think>, [INST] or <|fim_prefix|>.
_TAG = re.compile(r"\s*[^\w\s]+(\w(?:\S*\w)?)[^\w\s]+\s*")
_BARS = ("<|", "<\N{FULLWIDTH VERTICAL LINE}")
_CONTROL_NAMES = ("think", "tool_call", "tool_response")


class EncodedText(NamedTuple):
    ids: list[int]
    offsets: list[TextSpan]


class RenderedPrompt(str):
    """A chat template's output, which remembers where the template wrote control tokens.

    Text that a program joins to it with `+` counts as the template's.
    """

    written: list[TextSpan]

    def __new__(cls, text: str, written: Sequence[TextSpan] = ()) -> Self:
        self = super().__new__(cls, text)
        self.written = list(written)
        return self

    def __add__(self, other: str) -> "RenderedPrompt":
        return _joined(self, other) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: str) -> "RenderedPrompt":
        return _joined(other, self) if isinstance(other, str) else NotImplemented


def _written_spans(text: str) -> list[TextSpan]:
    """The parts of a text in which control tokens are read: all of an ordinary string."""
    return text.written if isinstance(text, RenderedPrompt) else [(0, len(text))]


def _joined(left: str, right: str) -> RenderedPrompt:
    shifted = [(start + len(left), end + len(left)) for start, end in _written_spans(right)]
    return RenderedPrompt(f"{left}{right}", _written_spans(left) + shifted)


class ControlTokens:
    """The added tokens that only a template may write. The others are ordinary words."""

    def __init__(self, files: TokenizerFiles) -> None:
        self._files, self._tokenizer = files, files.tokenizer
        self._added = self._tokenizer.get_added_tokens_decoder()
        self.named = frozenset(files.special.values())
        declared = {*self.named, *files.listed}
        templates = "\n".join(x.text for x in files.templates.values())
        self.ids: dict[str, int] = {
            token.content: token_id
            for token_id, token in self._added.items()
            if token.special or token.content in declared or _is_markup(token.content, templates)
            if not self._is_plain_character(token.content)
        }
        self._id_set = frozenset(self.ids.values())

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Finds control tokens, the longest first. Splitting by it keeps them."""
        longest_first = sorted(self.ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode_rendered(self, text: str) -> EncodedText:
        """Reads the control tokens that a template wrote, or all of those in an ordinary string."""
        return self._encode(text, _written_spans(text), add_special_tokens=False)

    def encode_plain(self, text: str) -> EncodedText:
        """Reads no control token. Those that the tokenizer puts around any text are added."""
        return self._encode(text, [], add_special_tokens=True)

    def encode_document(self, text: str) -> EncodedText:
        """Reads no control token, except a BOS that opens the text and an EOS that ends it."""
        opening, eos = len(self._files.leading_bos(text)), self._files.special.get("eos_token", "")
        closing = max(opening, len(text.removesuffix(eos)))
        ends = [(0, opening), (closing, len(text))]
        return self._encode(text, ends, add_special_tokens=not opening)

    def _encode(self, text: str, written: list[TextSpan], add_special_tokens: bool) -> EncodedText:
        """Only text inside one of the `written` spans can become a control token."""
        check_unicode("the prompt", text)
        spans = [found.span() for span in written for found in self.pattern.finditer(text, *span)]
        encoding = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        tokens = zip(encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True)
        found = [(i, offsets) for i, offsets, added in tokens if i in self._id_set and not added]
        # Usually the tokenizer has read exactly the control tokens that were written.
        if len(found) == len(spans) and all(
            token_id == self.ids[text[start:end]] and first < end and start < last
            for (token_id, (first, last)), (start, end) in zip(found, spans, strict=True)
        ):
            return EncodedText(encoding.ids, encoding.offsets)
        return self._renamed.encode(text, spans, add_special_tokens)

    def disable(self) -> None:
        """From now on, the tokenizer itself reads every control token as text."""
        tokens = (self._added[token_id] for token_id in self.ids.values())
        flagged = [changed_token(x, x.content, special=True) for x in tokens if not x.special]
        self._tokenizer.add_tokens(flagged)
        self._tokenizer.encode_special_tokens = True
        _keep_model_from_spelling(self._tokenizer, self.ids)

    def _is_plain_character(self, text: str) -> bool:
        """Some checkpoints pad with "!", or end with a line break: text has no other spelling."""
        is_in_model = self._tokenizer.model.token_to_id(text) is not None
        return text.isspace() or (len(text) == 1 and is_in_model)

    @cached_property
    def _renamed(self) -> "_RenamedTokenizer":
        return _RenamedTokenizer(self._tokenizer, self.ids)


def _is_markup(text: str, templates: str) -> bool:
    """Qwen does not flag <tool_call> as special, whereas Gemma's <table> is only HTML."""
    if not (tag := _TAG.fullmatch(text)):
        return False
    names = (*_CONTROL_NAMES, *ROLES) if templates else _CONTROL_NAMES
    return text.startswith(_BARS) or tag[1].lower() in names or text.strip() in templates


class _RenamedTokenizer:
    """The same tokenizer, with each control token under a name that nobody can guess.

    The whole text is still encoded in one pass, so prefix spaces, merges and the stripping of
    spaces beside a token all come out as they would if the vocabulary lacked the spelled token.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, control_ids: dict[str, int]) -> None:
        secret = secrets.token_hex(16)
        self._names = {text: f"<{secret}:{token_id}>" for text, token_id in control_ids.items()}
        self._control_ids, self._tokenizer = control_ids, without_added_tokens(tokenizer)
        self._id_set = frozenset(control_ids.values())
        renamed = {
            token_id: changed_token(x, self._names.get(x.content, x.content))
            for token_id, x in tokenizer.get_added_tokens_decoder().items()
        }
        self._tokenizer.add_tokens(list(renamed.values()))
        self._true_ids = {self._tokenizer.token_to_id(x.content): i for i, x in renamed.items()}
        _keep_model_from_spelling(self._tokenizer, control_ids)

    def encode(self, text: str, spans: list[TextSpan], add_special_tokens: bool) -> EncodedText:
        pieces, position = list[str](), 0
        origins = list[int]()  # For each character of the renamed text, its position in `text`.
        for start, end in spans:
            name = self._names[text[start:end]]
            pieces += text[position:start], name
            origins += [*range(position, start), *[start] * len(name)]
            position = end
        origins += range(position, len(text) + 1)
        renamed = "".join([*pieces, text[position:]])
        encoding = self._tokenizer.encode(renamed, add_special_tokens=add_special_tokens)
        offsets = [(origins[start], origins[end]) for start, end in encoding.offsets]
        tokens = zip(encoding.ids, encoding.tokens, encoding.special_tokens_mask, strict=True)
        ids = [i if is_added else self._true_id(i, piece) for i, piece, is_added in tokens]
        # A token that is normalised, or must be a whole word, is not matched just anywhere.
        # Where it is not, the text goes back to its usual spelling.
        covered = {
            (token_id, position)
            for token_id, (start, end) in zip(ids, offsets, strict=True)
            if token_id in self._id_set
            for position in range(start, end)
        }
        matched = [(a, b) for a, b in spans if (self._control_ids[text[a:b]], a) in covered]
        if len(matched) < len(spans):
            return self.encode(text, matched, add_special_tokens)
        return EncodedText(ids, offsets)

    def _true_id(self, token_id: int, piece: str) -> int:
        # In a vocabulary with gaps, an added token may be given the id of an ordinary one.
        if token_id not in self._true_ids or self._tokenizer.model.id_to_token(token_id) == piece:
            return token_id
        return self._true_ids[token_id]


def _keep_model_from_spelling(tokenizer: tokenizers.Tokenizer, control_ids: dict[str, int]) -> None:
    """A vocabulary may hold <s> as a piece like any other, so words are split inside it."""
    model, suffixes = tokenizer.model, defaultdict(list)
    for text, token_id in control_ids.items():
        is_piece = model.token_to_id(text) == token_id
        if is_piece and [x.id for x in model.tokenize(text)] == [token_id]:
            suffixes[text[0]].append(re.escape(text[1:]))
    if suffixes:
        pattern = "|".join(
            f"{re.escape(x)}(?={'|'.join(endings)})" for x, endings in suffixes.items()
        )
        split = pre_tokenizers.Split(Regex(pattern), "merged_with_previous")
        usual = tokenizer.pre_tokenizer
        tokenizer.pre_tokenizer = (
            split if usual is None else pre_tokenizers.Sequence([usual, split])
        )
