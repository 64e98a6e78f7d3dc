"""Where a checkpoint's files are: in a folder, or in the Hugging Face cache, fetched if need be."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from lumora.errors import LumoraError
from lumora.models.checkpoints import hub
from lumora.models.checkpoints.settings import Settings, missing
from lumora.models.checkpoints.weights import Weights
from lumora.models.layers.config import DecoderConfig
from lumora.models.layers.decoder import LowRank
from lumora.models.text.tokenizer import Tokenizer
from lumora.models.text.tokenizer_files import TEMPLATE_FILES

_WEIGHTS, _INDEX = "model.safetensors", ".index.json"
ADAPTER_CONFIG = "adapter_config.json"
_SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *TEMPLATE_FILES.values(),
)
_SMALL_FILES = [*_SIDE_FILES, "modules.json", _WEIGHTS + _INDEX]
Signature = Mapping[str, tuple[int | str, ...]]  # The shapes of a graph's inputs, then its outputs.


class Source:
    """A checkpoint's folder, local or from the Hub. GGUF and `.lumora` files subclass it.

    Weights are downloaded last, so that an unsupported model is refused before that.
    """

    is_quantized = False
    defaults = Settings(Path(), {})  # The options that a model had when it was exported.
    # The fields below are for an architecture that is imported from Transformers.
    is_always_imported = False  # Even if the library has it.
    archive: Any = None  # The `.lumora` file that holds its definition, if one does.
    definition: tuple[Callable[[], Any], dict[str, Any]] | None = None  # Its graph and settings.
    convert_weights: Callable[[Weights], Weights] | None = None  # To the definition's names.

    def __init__(self, name_or_path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name_or_path)
        self.folder = Path(os.path.expanduser(self.name))
        self.is_remote, self._side_files = False, set(_SIDE_FILES)
        if self.name and self.folder.is_dir():
            return
        if self.folder.is_file():
            raise LumoraError(
                f"{self.name} is a file: give the folder that holds config.json and {_WEIGHTS}"
            )
        if not isinstance(name_or_path, str) or not hub.NAME.fullmatch(self.name):
            raise LumoraError(
                f"there is no folder {self.name!r}: give a model's folder, or its name on the "
                "Hugging Face Hub, such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        self.is_remote = True
        self.folder = _cached(self.name) or hub.download(self.name, _SMALL_FILES)

    @cached_property
    def config(self) -> Settings:
        """config.json, or else the model_index.json of a Diffusers pipeline."""
        if not (self.folder / "config.json").exists():
            index = self.settings("model_index.json", optional=True)
            if index.values:
                return index
            if self.has_adapter_files:
                raise LumoraError(
                    f"{self.name} holds an adapter, but no model: give the model that it was "
                    "trained on, and this folder as the adapter"
                )
            self._raise_if_gguf_folder()
        return Settings.read(self.folder / "config.json")

    @property
    def has_adapter_files(self) -> bool:
        """Transformers applies an adapter to the weights beside it only in a local folder."""
        return not self.is_remote and (self.folder / ADAPTER_CONFIG).exists()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder)

    @cached_property
    def generation_config(self) -> Settings:
        return Settings.read(self.folder / "generation_config.json", optional=True)

    def eos_ids(self) -> frozenset[int]:
        # Checkpoints disagree on where the token that ends a turn is listed, so all of them count.
        ids = []
        for file in ("config.json", "generation_config.json"):
            ids += Settings.read(self.folder / file, optional=True).integers("eos_token_id")
        if (self.folder / "tokenizer.json").exists() and self.tokenizer.eos_id is not None:
            ids.append(self.tokenizer.eos_id)
        return frozenset(ids)

    def decoder_start(self) -> list[int]:
        """The tokens that an encoder-decoder's answer begins with."""
        settings = self.config.with_values(**self.generation_config.values)
        start = settings.integers("decoder_start_token_id") or settings.integers("bos_token_id")
        settings.expect(bool(start), "decoder_start_token_id", "a token id")
        return start + settings.integers("forced_bos_token_id")

    def fetch(self, *files: str) -> None:
        """Downloads those of `files` that the checkpoint has, unless they are in its folder."""
        self._side_files.update(x for x in files if ".safetensors" not in x)
        if self.is_remote and (absent := hub.lacking(self.name, self.folder, list(files))):
            hub.download(self.name, absent, revision=self.folder.name)

    def settings(self, file: str, *, optional: bool = False) -> Settings:
        """Fetches and reads one JSON file."""
        self.fetch(file)
        return Settings.read(self.folder / file, optional=optional)

    def side_files(self) -> dict[str, bytes]:
        """The files other than weights that the model has read or may read, for exporting."""
        if not self.folder.is_dir():
            raise missing(self.folder)
        paths = {name: self.folder / name for name in sorted(self._side_files)}
        return {name: path.read_bytes() for name, path in paths.items() if path.is_file()}

    def weights(self, name: str = _WEIGHTS) -> Weights:
        stored = Weights(self.name, self.weight_files(name))
        return self.convert_weights(stored) if self.convert_weights else stored

    def weight_files(self, name: str = _WEIGHTS) -> dict[Path, list[str] | None]:
        """Each weight file, with the tensors that the index places in it (None: all it has).

        `name` is the file that holds all of the weights, unless they are sharded.
        """
        name = self._transformers_file() if name == _WEIGHTS else self._diffusers_file(name)
        single = self.folder / name
        files = _shards(single) if name.endswith(_INDEX) else dict.fromkeys([single])
        self.fetch(*(path.relative_to(self.folder).as_posix() for path in files))
        if single in files and not single.exists():
            raise LumoraError(
                f"{self.name} has no {name}: restore the file, or, if the weights are in "
                "another format, save them as safetensors with Transformers' save_pretrained"
            )
        return files

    def tensors(self, config: DecoderConfig) -> dict[str, Any]:
        """The tensors that a language model reads."""
        return config.select(self.weights())

    def adapter(self, config: DecoderConfig) -> dict[str, LowRank]:
        """The adapter in a `.lumora` file. Other sources have none."""
        return {}

    def check_signature(self, signature: Signature) -> None:
        """Checks that a `.lumora` file's graph is the one that its settings describe."""

    def _transformers_file(self) -> str:
        """The file that config.json names, or else the single file, or else the index."""
        config = Settings.read(self.folder / "config.json", optional=True)
        if (named := config.get("transformers_weights")) is not None:
            suffixes = ".safetensors", f".safetensors{_INDEX}"
            is_valid = _is_inside(named) and named.endswith(suffixes)
            config.expect(is_valid, "transformers_weights", "a safetensors file in this folder")
            self.fetch(named)
            return str(named)
        index = self.folder / (_WEIGHTS + _INDEX)
        if not index.exists():
            return _WEIGHTS
        # Saving a sharded model as one file leaves its stale index behind. A cache with no list of
        # the repository's files is trusted if it has all of the shards.
        is_listed = self.is_remote and hub.listing(self.name, self.folder.name) is not None
        if is_listed or (self.is_remote and not all(path.exists() for path in _shards(index))):
            self.fetch(_WEIGHTS)
        return _WEIGHTS if (self.folder / _WEIGHTS).exists() else index.name

    def _diffusers_file(self, name: str) -> str:
        """Unlike Transformers, Diffusers prefers an index to the single file."""
        if not (self.folder / name).exists():
            self.fetch(name + _INDEX)
        return name + _INDEX if (self.folder / (name + _INDEX)).exists() else name

    def _raise_if_gguf_folder(self) -> None:
        if self.is_remote and any(x.endswith(".gguf") for x in hub.listing(self.name) or ()):
            raise LumoraError(f"{self.name} holds GGUF files: name one, as in {self.name}:Q4_K_M")
        if not self.is_remote and (file := min(self.folder.glob("*.gguf"), default=None)):
            raise LumoraError(f"{self.name} holds GGUF files: give the path of one, such as {file}")


def _is_inside(file: object) -> bool:
    return isinstance(file, str) and not Path(file).anchor and ".." not in Path(file).parts


def _shards(path: Path) -> dict[Path, list[str] | None]:
    index = Settings.read(path).section("weight_map")
    shards: dict[Path, list[str]] = {}
    for tensor, file in index.values.items():
        index.expect(_is_inside(file), tensor, "the name of a file in the model's folder")
        shards.setdefault(path.parent / file, []).append(tensor)
    return dict(shards)


def _cached(name: str) -> Path | None:
    """The model's folder in the cache, if an earlier download got as far as the weights."""
    config = hub.cached(name, "config.json") or hub.cached(name, "model_index.json")
    if config is None or not any(config.parent.rglob("*.safetensors")):
        return None
    # Transformers leaves no list of the repository's files, so only these can be expected.
    needed = _SMALL_FILES if hub.listing(name) else ["tokenizer.json", "tokenizer_config.json"]
    # added_tokens.json nearly always repeats tokenizer.json, so its absence starts no download.
    needed = [file for file in needed if file != "added_tokens.json"]
    return None if hub.lacking(name, config.parent, needed) else config.parent
