"""What sentence-transformers puts around an encoder: a prompt, truncation, pooling and a norm."""

import re
from pathlib import Path

import tokenizers
from tokenizers import normalizers, processors

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings, damaged, read_json
from lumora.models.source import Source
from lumora.models.text.control_tokens import ControlTokens
from lumora.models.text.tokenizer_files import read_tokenizer_files

# With the flags of older checkpoints, in the order in which their results are joined.
_POOLINGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_MODULES = ("Transformer", "Pooling", "Normalize")
_MODULES_FILE, _BERT_FILE = "modules.json", "sentence_bert_config.json"
_LIBRARY_FILE = "config_sentence_transformers.json"


class SentenceTransformerSettings:
    """A checkpoint's sentence-transformers settings. With none, the tokens are mean-pooled."""

    def __init__(self, source: Source, positions: int) -> None:
        folder = source.folder
        source.fetch(_MODULES_FILE, _BERT_FILE, _LIBRARY_FILE)
        modules = _read_modules(folder / _MODULES_FILE)
        self.is_normalised = len(modules) == len(_MODULES)
        pooling = Settings(folder, {})
        if modules:
            pooling = source.settings(f"{modules[1].get('path')}/config.json")
        self.poolings = _poolings(pooling)
        self.prompt = _prompt(Settings.read(folder / _LIBRARY_FILE, optional=True))
        if self.prompt:
            pooling.only("include_prompt", True)

        bert_config = Settings.read(folder / _BERT_FILE, optional=True)
        bert_config.only("transformer_task", "feature-extraction")
        bert_config.only("module_output_name", "token_embeddings")
        for name in ("processing_kwargs", "model_args", "tokenizer_args", "config_args"):
            bert_config.only(name, {})
        lowers_case = bert_config.flag("do_lower_case")
        self.tokenizer, self.prompt = _text_tokenizer(folder, self.prompt, lowers_case=lowers_case)
        tokenizer = Settings.read(folder / "tokenizer_config.json", optional=True)
        self.truncation_side = tokenizer.only("truncation_side", "right", "left")
        default_length = int(min(tokenizer.number("model_max_length", positions), positions))
        self.max_length = min(bert_config.size("max_seq_length", default_length), positions)

    def pool(self, x: lm.Tensor, lengths: lm.Tensor) -> lm.Tensor:
        """One vector for each row of `[batch, length, hidden]`, from its first `lengths` tokens."""
        y = lm.concat([_pooled(x, lengths, mode) for mode in self.poolings], axis=-1)
        if not self.is_normalised:
            return y
        return y / lm.maximum(lm.sqrt(lm.sum(y * y, axis=-1, keepdims=True)), 1e-12)


def truncated(encoding: tokenizers.Encoding, limit: int, side: str) -> list[int]:
    """At most `limit` ids. The text is cut on that side, and the special tokens are kept."""
    ids: list[int] = encoding.ids
    if (excess := len(ids) - limit) <= 0:
        return ids
    is_added = encoding.special_tokens_mask
    start, end = is_added.index(0), len(ids) - is_added[::-1].index(0)
    first = start if side == "left" else end - excess
    return ids[:first] + ids[first + excess :]


def _text_tokenizer(
    folder: Path, prompt: str, *, lowers_case: bool
) -> tuple[tokenizers.Tokenizer, str]:
    """A tokenizer that reads no control token in a text, and the prompt to put before each text."""
    files = read_tokenizer_files(folder)
    tokenizer, control = files.tokenizer, ControlTokens(files)
    if lowers_case:
        steps = [normalizers.Lowercase(), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([x for x in steps if x is not None])
    # The checkpoint's own prompt may hold control tokens. Up to the last, it is added as ids.
    end = max((found.end() for found in control.pattern.finditer(prompt)), default=0)
    if end:
        encoding, prompt = tokenizer.encode(prompt[:end]), prompt[end:]
        count = len(encoding.ids) - encoding.special_tokens_mask[::-1].index(0)
        around = {"before": slice(count), "after": slice(count, None)}
        tokenizer.post_processor = processors.TemplateProcessing(
            single="before $A after",
            special_tokens=[
                {"id": name, "ids": encoding.ids[part], "tokens": encoding.tokens[part]}
                for name, part in around.items()
            ],
        )
    control.switch_off()
    return tokenizer, prompt


def _pooled(x: lm.Tensor, lengths: lm.Tensor, mode: str) -> lm.Tensor:
    if mode == "cls":
        return x[:, 0]
    if mode == "lasttoken":
        return x[lm.arange(x.shape[0]), lengths - 1]
    positions, count = lm.arange(x.shape[1])[:, None], lengths[:, None].astype(lm.float32)
    is_real = positions < lengths[:, None, None]
    if mode == "max":
        return lm.max(lm.where(is_real, x, -lm.inf), axis=1)
    if mode == "weightedmean":
        x, count = x * (positions + 1).astype(lm.float32), count * (count + 1) / 2
    total = lm.sum(lm.where(is_real, x, 0), axis=1)
    return total / (lm.sqrt(count) if mode == "mean_sqrt_len_tokens" else count)


def _read_modules(path: Path) -> list[Settings]:
    if not path.is_file():
        return []
    listed = read_json(path)
    if not isinstance(listed, list) or not all(isinstance(x, dict) for x in listed):
        raise damaged(path, "it holds no list of modules")
    modules = [Settings(path, entry) for entry in listed]
    remedy = "choose a model of Transformer, Pooling and perhaps Normalize, in that order"
    for position, module in enumerate(modules):
        kind = str(module.get("type"))
        # The library has moved its classes between releases.
        is_own = kind.startswith("sentence_transformers.")
        if not is_own or (kind.rpartition(".")[2],) != _MODULES[position : position + 1]:
            raise LumoraError(f"{path}: the module {kind} is not implemented there: {remedy}")
    if len(modules) < 2:
        raise LumoraError(f"{path} lists no Pooling module: {remedy}")
    modules[0].only("path", "")
    is_inside = re.fullmatch(r"\w[\w.-]*", str(modules[1].get("path", "")))
    modules[1].expect(bool(is_inside), "path", "the name of a folder beside it")
    return modules


def _poolings(settings: Settings) -> list[str]:
    flagged = [mode for mode, flag in _POOLINGS.items() if settings.flag(flag)]
    given = settings.get("pooling_mode", flagged or "mean")
    modes = given if isinstance(given, list) and given else [given]
    known = all(mode in list(_POOLINGS) for mode in modes)
    settings.expect(known, "pooling_mode", f"among {', '.join(_POOLINGS)}")
    return modes


def _prompt(settings: Settings) -> str:
    settings.only("model_type", "SentenceTransformer")
    settings.only("truncate_dim", None)
    if (name := settings.get("default_prompt_name")) is None:
        return ""
    prompt = settings.section("prompts").get(str(name))
    settings.expect(isinstance(prompt, str), "default_prompt_name", "one of the prompts")
    return str(prompt)
