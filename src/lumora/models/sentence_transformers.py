"""The files that sentence-transformers saves beside a `SentenceTransformer` or a `CrossEncoder`."""

import re
from collections.abc import Callable

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings, damaged, read_json
from lumora.models.checkpoints.weights import Weights
from lumora.models.pooling import Activation, Dense, Pooling, normalize, torch_activation
from lumora.models.source import Source
from lumora.models.text.encoder_tokenizer import EncoderTokenizer, Prompt, checked_text
from lumora.models.text.vocabulary_files import VOCABULARY_FILES

_MODULES_FILE, _BERT_FILE = "modules.json", "sentence_bert_config.json"
_LIBRARY_FILE = "config_sentence_transformers.json"


class _TransformerSettings:
    """What both kinds share: the tokenizer, its prompts, and the limit on tokens."""

    def __init__(self, source: Source, positions: int, model_type: str, task: str) -> None:
        folder = source.folder
        source.fetch(_MODULES_FILE, _BERT_FILE, _LIBRARY_FILE)
        if not (folder / "tokenizer.json").is_file():
            source.fetch(*VOCABULARY_FILES)
        self._library = library = Settings.read(folder / _LIBRARY_FILE, optional=True)
        library.only("model_type", model_type)
        listed = library.section("prompts")
        self.prompts: dict[str, str] = {name: listed.get(name, "") for name in listed.values}
        for name, text in self.prompts.items():
            listed.expect(isinstance(text, str), name, "the text of a prompt")
        default = library.get("default_prompt_name")
        is_known = default is None or default in list(self.prompts)
        library.expect(is_known, "default_prompt_name", "one of the prompts")

        self._transformer = transformer = Settings.read(folder / _BERT_FILE, optional=True)
        transformer.only("transformer_task", task)
        for name in ("processing_kwargs", "model_args", "tokenizer_args", "config_args"):
            transformer.only(name, {})
        lowers_case = transformer.flag("do_lower_case")
        self.tokenizer = EncoderTokenizer(folder, self.prompts, lowers_case=lowers_case)
        self.default_prompt = self.tokenizer.prompts.get(default, Prompt())
        default_length = int(min(self.tokenizer.model_max_length, positions))
        self.max_length = min(transformer.size("max_seq_length", default_length), positions)


class SentenceTransformerSettings(_TransformerSettings):
    """From an encoder's tokens to one vector. With no settings, it is their mean."""

    def __init__(self, source: Source, positions: int, hidden_size: int) -> None:
        super().__init__(source, positions, "SentenceTransformer", "feature-extraction")
        self._transformer.only("module_output_name", "token_embeddings")
        remedy = "choose a model of Transformer, Pooling and then any of Dense and Normalize"
        modules = _read_modules(source, ["Pooling"], ["Dense", "Normalize"], remedy)
        pooling = Settings(source.folder, {})
        if modules:
            pooling = source.settings(f"{modules[0][1]}/config.json")
        self.pooling = Pooling(pooling)
        self.dimensions = hidden_size * len(self.pooling.modes)
        self._modules: list[Callable[[lm.Tensor], lm.Tensor]] = []
        for kind, folder in modules[1:]:
            if kind == "Dense":
                self._modules.append(dense := Dense(source, folder, self.dimensions))
                self.dimensions = dense.out_features
            else:
                self._modules.append(normalize)
        self.is_normalised = self._modules[-1:] == [normalize]
        self.dimensions = min(self.dimensions, self._library.size("truncate_dim", self.dimensions))

    def load(self, weights: Weights) -> None:
        for module in self._modules:
            if isinstance(module, Dense):
                module.load(weights)

    def embed(self, x: lm.Tensor, lengths: lm.Tensor, starts: lm.Tensor | None) -> lm.Tensor:
        x = self.pooling(x, lengths, starts)
        for module in self._modules:
            x = module(x)
        return x if x.shape[1] == self.dimensions else x[:, : self.dimensions]

    def prompt(self, name: str | None, text: str | None) -> Prompt:
        """The prompt that a caller has named or written, or else the checkpoint's default."""
        if name is not None and text is not None:
            raise LumoraError("both a prompt and a prompt's name are given: drop one")
        if text is not None:
            return Prompt(checked_text(text, "prompt"))
        if name is None:
            return self.default_prompt
        if name not in list(self.prompts):
            known = f"choose one of {', '.join(self.prompts)}, or " if self.prompts else ""
            problem = f"this model has no prompt named {name!r:.80}"
            raise LumoraError(f"{problem}: {known}give the prompt's text")
        return self.tokenizer.prompts[name]


class CrossEncoderSettings(_TransformerSettings):
    """`activation` turns the logit of a query and a document into their score."""

    def __init__(self, source: Source, positions: int) -> None:
        super().__init__(source, positions, "CrossEncoder", "sequence-classification")
        self._transformer.only("module_output_name", "scores")
        _read_modules(source, [], [], "choose a classifier whose only module is Transformer")
        if self.default_prompt != Prompt():
            self._library.only("default_prompt_name", None)
        # Releases of sentence-transformers store the activation in different places, newest first.
        places = [
            (self._library, "activation_fn"),
            (source.config.section("sentence_transformers"), "activation_fn"),
            (source.config, "sbert_ce_default_activation_function"),
        ]
        settings, name = next(((x, name) for x, name in places if x.get(name)), places[0])
        self.activation: Activation = torch_activation(settings, name, "Sigmoid")


def _read_modules(
    source: Source, required: list[str], optional: list[str], remedy: str
) -> list[tuple[str, str]]:
    """The class and the folder of each module after Transformer. `optional` ones come last."""
    path = source.folder / _MODULES_FILE
    if not path.is_file():
        return []
    listed = read_json(path)
    if not isinstance(listed, list) or not all(isinstance(x, dict) for x in listed):
        raise damaged(path, "it holds no list of modules")
    expected, modules = ["Transformer", *required], []
    for position, module in enumerate(Settings(path, entry) for entry in listed):
        name, folder = str(module.get("type")), str(module.get("path", ""))
        # The library has moved its classes between releases.
        is_own, kind = name.startswith("sentence_transformers."), name.rpartition(".")[2]
        if not is_own or kind not in (expected[position : position + 1] or optional):
            raise LumoraError(f"{path}: the module {name} is not implemented there: {remedy}")
        if kind == "Transformer":
            module.only("path", "")
        elif kind != "Normalize":
            is_inside = re.fullmatch(r"\w[\w.-]*", folder)
            module.expect(bool(is_inside), "path", "the name of a folder beside it")
        modules.append((kind, folder))
    if len(modules) < len(expected):
        raise LumoraError(f"{path} lists no {expected[-1]} module: {remedy}")
    return modules[1:]
