"""A checkpoint's tokenizer files, read as Transformers' `AutoTokenizer` reads them.

`tokenizer.json` holds the vocabulary and the steps. `tokenizer_config.json` overrules some of it,
and which of its settings count depends on the tokenizer's class in Transformers.
"""

from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings, damaged, missing
from lumora.models.text.vocabulary_files import FILE_OF_CLASS, read_vocabulary

TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
# In the order in which Transformers numbers those that the vocabulary lacks.
_ROLES = tuple(f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CLASS_OF_MODEL = {
    **dict.fromkeys(("bert", "distilbert", "electra", "mobilebert"), "Bert"),
    "camembert": "Camembert",
    "mpnet": "MPNet",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "gpt2": "GPT2",
    "albert": "Albert",
    "mbart": "MBart",
    **dict.fromkeys(("t5", "mt5", "umt5", "longt5"), "T5"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2"),
    **dict.fromkeys(("gemma3", "gemma3_text"), "Gemma"),
}
_SAME_CLASS = {"Camembert": "XLMRoberta"}
_SAME_CLASS |= dict.fromkeys(("DistilBert", "Electra", "MobileBert"), "Bert")
# These drop white space before SentencePiece sees it, whatever tokenizer.json says.
_SPLITTING_AT_SPACES = ("Albert", "MBart", "T5", "XLMRoberta")
_VOCABULARY_OF_CLASS: dict[str, type] = {
    **dict.fromkeys(("Bert", "MPNet"), tokenizers.models.WordPiece),
    "Roberta": tokenizers.models.BPE,
    **dict.fromkeys(_SPLITTING_AT_SPACES, tokenizers.models.Unigram),
}
# Unless their settings ask for them, these classes give a model no token types.
_WITHOUT_TOKEN_TYPES = ("DistilBert", "MPNet", "PreTrained", "Roberta", "TokenizersBackend")
_FAIRSEQ_TOKENS = {f"{x}_token": f"<{x}>" for x in ("unk", "pad", "mask")}
_FAIRSEQ_TOKENS |= {"bos_token": "<s>", "cls_token": "<s>", "eos_token": "</s>"}
_FAIRSEQ_TOKENS |= {"sep_token": "</s>"}
# The classes that have settings of their own, with the special tokens that they assume.
_DEFAULT_TOKENS = {
    "Bert": {f"{x}_token": f"[{x.upper()}]" for x in ("unk", "sep", "pad", "cls", "mask")},
    "MPNet": _FAIRSEQ_TOKENS | {"unk_token": "[UNK]"},
    **dict.fromkeys(("Roberta", "XLMRoberta"), _FAIRSEQ_TOKENS),
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Gemma": {f"{x}_token": f"<{x}>" for x in ("bos", "eos", "unk", "pad", "mask")},
}
SENTENCEPIECE_SPACE = "\u2581"  # How SentencePiece writes a space.


class TemplateSource(NamedTuple):
    text: str
    path: Path


class TokenizerFiles(NamedTuple):
    tokenizer: tokenizers.Tokenizer
    special: dict[str, str]  # By the names that templates know them by, such as "eos_token".
    templates: dict[str, TemplateSource]  # By the keys of TEMPLATE_FILES.
    listed: tuple[str, ...] = ()  # Control tokens that have no name.

    def leading_bos(self, text: str) -> str:
        """The BOS token if `text` starts with it, and so needs no second one. Otherwise ""."""
        bos = self.special.get("bos_token", "")
        return bos if text.startswith(bos) and self.tokenizer.token_to_id(bos) is not None else ""


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    settings = Settings.read(folder / "tokenizer_config.json", optional=True)
    path = folder / "tokenizer.json"
    tokenizer = read_tokenizer(path) if path.is_file() else _from_vocabulary(settings)
    class_name = _class_name(settings, tokenizer)
    _apply_class_settings(tokenizer, class_name, settings)

    named, extra = _special_tokens(settings)
    if "added_tokens_decoder" in settings.values:
        tokenizer = _with_listed_tokens(tokenizer, settings, replaces=bool(class_name))
    else:
        older = Settings.read(folder / "special_tokens_map.json", optional=True)
        older_named, older_extra = _special_tokens(older)
        named, extra = named | older_named, extra + older_extra
        _add_older_tokens(tokenizer, folder, [*named.values(), *extra])
    for role, text in _DEFAULT_TOKENS.get(class_name, {}).items():
        if role not in settings.values and tokenizer.token_to_id(text) is not None:
            named.setdefault(role, AddedToken(text, special=True))
    _add_special_tokens(tokenizer, settings, named, extra)
    if class_name == "Qwen2":  # It alone resets the flags of tokens that it already has.
        texts = (token.content for token in (*named.values(), *extra))
        added = {x.content for x in tokenizer.get_added_tokens_decoder().values()}
        tokenizer.add_tokens([AddedToken(x, special=True) for x in texts if x in added])
    tokenizer.encode_special_tokens = settings.flag("split_special_tokens")

    listed = tuple(x.content for x in extra + _token_list(settings, "chat_control_tokens"))
    special = {name: token.content for name, token in named.items()}
    return TokenizerFiles(tokenizer, special, _templates(settings), listed)


def gives_token_types(settings: Settings) -> bool:
    """Whether the model is told which text of a pair each token is from."""
    if (inputs := settings.get("model_input_names")) is None:
        return _declared_class(settings) not in _WITHOUT_TOKEN_TYPES
    settings.expect(isinstance(inputs, list), "model_input_names", "a list of names")
    return "token_type_ids" in inputs


def without_added_tokens(tokenizer: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A tokenizer with the same steps. The vocabulary is shared, not copied."""
    bare = tokenizers.Tokenizer(tokenizer.model)
    for step in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(bare, step, getattr(tokenizer, step))
    return bare


def sentencepiece_decoder(*, strips_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SENTENCEPIECE_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if strips_space else steps)


def changed_token(token: AddedToken, content: str, **flags: bool) -> AddedToken:
    return AddedToken(content, **{flag: getattr(token, flag) for flag in _TOKEN_FLAGS} | flags)


def read_tokenizer(path: Path) -> tokenizers.Tokenizer:
    if not path.is_file():
        raise missing(path)
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(path.read_bytes())
    except Exception as error:  # The library has no error class of its own.
        raise damaged(path, error) from error
    # Settings left over from training would silently truncate or pad a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _from_vocabulary(settings: Settings) -> tokenizers.Tokenizer:
    folder, declared = settings.path.parent, _declared_class(settings)
    name = _SAME_CLASS.get(declared, declared)
    if name in FILE_OF_CLASS and (folder / FILE_OF_CLASS[name]).is_file():
        older = Settings.read(folder / "special_tokens_map.json", optional=True)
        named = _special_tokens(settings)[0] | _special_tokens(older)[0]
        special = _DEFAULT_TOKENS[name] | {role: x.content for role, x in named.items()}
        return read_vocabulary(folder, name, special)
    if name == "XLMRoberta" or any((folder / x).is_file() for x in FILE_OF_CLASS.values()):
        raise LumoraError(
            f"{folder / 'tokenizer.json'} is missing, and a {declared}Tokenizer is not implemented "
            "without it: write it with save_pretrained of Transformers' AutoTokenizer"
        )
    raise missing(folder / "tokenizer.json")


def _declared_class(settings: Settings) -> str:
    """The tokenizer's class in Transformers, without the ending that all of them share."""
    config = Settings.read(settings.path.with_name("config.json"), optional=True)
    model_type = str(config.get("model_type"))
    declared = str(settings.get("tokenizer_class", config.get("tokenizer_class", "")))
    name = declared.removesuffix("Fast").removesuffix("Tokenizer")
    # Transformers distrusts the class that checkpoints of these types declare.
    if not name or model_type in ("qwen2", "mistral", "mixtral"):
        name = _CLASS_OF_MODEL.get(model_type, "")
    return name


def _class_name(settings: Settings, tokenizer: tokenizers.Tokenizer) -> str:
    """The class if it has settings of its own, or "" if it takes tokenizer.json as it is."""
    declared = _declared_class(settings)
    name = _SAME_CLASS.get(declared, declared)
    if name in _VOCABULARY_OF_CLASS:
        return name if isinstance(tokenizer.model, _VOCABULARY_OF_CLASS[name]) else ""
    is_bpe = isinstance(tokenizer.model, tokenizers.models.BPE)
    if name == "Llama" and (_byte_level_steps(tokenizer.pre_tokenizer) or not is_bpe):
        return ""
    return name if name in _DEFAULT_TOKENS else ""


def _apply_class_settings(
    tokenizer: tokenizers.Tokenizer, class_name: str, settings: Settings
) -> None:
    if class_name in ("Bert", "MPNet"):
        has_setting = settings.get("strip_accents") is not None
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=bool(settings.only("tokenize_chinese_chars", True, False)),
            # With None, accents are stripped if the text is lowercased.
            strip_accents=settings.flag("strip_accents") if has_setting else None,
            lowercase=bool(settings.only("do_lower_case", True, False)),
        )
    elif class_name in _SPLITTING_AT_SPACES:
        is_fixed = class_name in ("MBart", "T5")
        scheme = "always" if is_fixed or settings.only("add_prefix_space", True, False) else "never"
        words = pre_tokenizers.Metaspace(SENTENCEPIECE_SPACE, scheme)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), words])
    elif class_name in ("GPT2", "Qwen2", "Roberta"):
        for step in _byte_level_steps(tokenizer.pre_tokenizer):
            step.add_prefix_space = settings.flag("add_prefix_space")
    elif class_name == "Llama":
        scheme = "never"
        if settings.only("add_prefix_space", True, False):
            # A legacy tokenizer also puts a space after each special token.
            scheme = "always" if settings.flag("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SENTENCEPIECE_SPACE, scheme, split=False)
        tokenizer.decoder = sentencepiece_decoder(strips_space=scheme != "never")


def _byte_level_steps(step: Any) -> list[Any]:
    steps: Any = step if isinstance(step, pre_tokenizers.Sequence) else [step]
    return [x for x in steps if isinstance(x, pre_tokenizers.ByteLevel)]


def _token(settings: Settings, name: str, value: Any, **flags: bool) -> AddedToken:
    """From its text, or from an object with its `content` and flags."""
    fields = value if isinstance(value, dict) else {"content": value}
    given = {flag: fields[flag] for flag in _TOKEN_FLAGS if fields.get(flag) is not None}
    is_valid = isinstance(fields.get("content"), str) and {*map(type, given.values())} <= {bool}
    settings.expect(is_valid, name, "a token's text")
    return AddedToken(fields["content"], **given | flags)


def _token_list(settings: Settings, name: str) -> list[AddedToken]:
    values = settings.get(name, [])
    settings.expect(isinstance(values, list), name, "a list of tokens")
    return [_token(settings, name, value, special=True) for value in values]


def _special_tokens(settings: Settings) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """The special tokens that have a name, and those that are only listed."""
    values = {role: settings.get(role) for role in _ROLES}
    for name, value in settings.values.items():
        if name.endswith("_token") and isinstance(value, str | dict):
            values[name] = value
    newer_key = "extra_special_tokens"
    key = newer_key if settings.get(newer_key) else "additional_special_tokens"
    is_named = isinstance(settings.get(key), dict)
    if is_named:
        values |= settings.get(key)
    named = {
        name: _token(settings, name if name in settings.values else key, value, special=True)
        for name, value in values.items()
        if value is not None
    }
    return named, [] if is_named else _token_list(settings, key)


def _with_listed_tokens(
    tokenizer: tokenizers.Tokenizer, settings: Settings, *, replaces: bool
) -> tokenizers.Tokenizer:
    """With the tokens of `added_tokens_decoder`, beside those of tokenizer.json or instead."""
    entries = settings.section("added_tokens_decoder")
    is_numbered = all(key.isdecimal() and len(key) <= 10 for key in entries.values)
    settings.expect(is_numbered, "added_tokens_decoder", "an object whose keys are token ids")
    listed = {int(key): _token(entries, key, value) for key, value in entries.values.items()}
    if listed == tokenizer.get_added_tokens_decoder():
        return tokenizer
    tokenizer = without_added_tokens(tokenizer) if replaces else tokenizer
    tokenizer.add_tokens([listed[token_id] for token_id in sorted(listed)])
    return tokenizer


def _add_older_tokens(
    tokenizer: tokenizers.Tokenizer, folder: Path, special: list[AddedToken]
) -> None:
    """Before `added_tokens_decoder`, added tokens had a file of their own."""
    older = Settings.read(folder / "added_tokens.json", optional=True)
    for text, token_id in older.values.items():
        older.expect(type(token_id) is int, text, "a token id")
    taken, special_texts = tokenizer.get_added_tokens_decoder(), {x.content for x in special}
    texts = [x for x in sorted(older.values, key=older.get) if older.get(x) not in taken]
    tokenizer.add_tokens([AddedToken(x, special=x in special_texts) for x in texts])


def _add_special_tokens(
    tokenizer: tokenizers.Tokenizer,
    settings: Settings,
    named: dict[str, AddedToken],
    extra: list[AddedToken],
) -> None:
    """Makes each of these a special added token, unless it is one already."""
    added = {x.content: x for x in tokenizer.get_added_tokens_decoder().values()}
    new = []
    for name, token in named.items():
        text = token.content
        if text in added and not added[text].special:
            new.append(changed_token(added[text], text, special=True))
        # A model exported from GGUF names no class, and may pad with an ordinary token.
        is_ordinary = name in _ROLES and tokenizer.token_to_id(text) is not None
        if text not in added and (settings.get("tokenizer_class") or not is_ordinary):
            new.append(token)
    new += [token for token in extra if token.content not in added]
    if new:
        tokenizer.add_tokens(new)


def _templates(settings: Settings) -> dict[str, TemplateSource]:
    """Template files take precedence over the templates in tokenizer_config.json."""
    paths = {name: settings.path.parent / file for name, file in TEMPLATE_FILES.items()}
    if in_files := {name: _read_template(path) for name, path in paths.items() if path.is_file()}:
        return in_files
    given = settings.get("chat_template", "")
    if isinstance(given, list):
        given = {str(x.get("name")): x.get("template") for x in given if isinstance(x, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    texts = {name: named[name] for name in TEMPLATE_FILES if name in named}
    is_valid = bool(texts) and all(isinstance(text, str) for text in texts.values())
    settings.expect(is_valid, "chat_template", 'text, or a list with a "default"')
    return {name: TemplateSource(text, settings.path) for name, text in texts.items() if text}


def _read_template(path: Path) -> TemplateSource:
    try:
        return TemplateSource(path.read_bytes().decode("utf-8-sig"), path)
    except UnicodeDecodeError as error:
        raise damaged(path, error) from error
