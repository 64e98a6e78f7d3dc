"""Where a checkpoint's files are: in a folder, or in the Hugging Face cache, fetched if need be."""

import os
import re
from functools import cached_property
from pathlib import Path

from lumora.errors import LumoraError
from lumora.models.settings import Settings
from lumora.models.tokenizer import Tokenizer

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    _INDEX,
]
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?", re.ASCII)


class Source:
    """A checkpoint's folder. Weights come last, so that a model can be refused before they do."""

    def __init__(self, name_or_path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name_or_path)
        self.folder = Path(os.path.expanduser(self.name))
        self.is_remote = False
        if self.name and self.folder.is_dir():
            return
        if self.folder.is_file():
            raise LumoraError(
                f"{self.name} is a file: give the folder that holds config.json and {_WEIGHTS}"
            )
        if not isinstance(name_or_path, str) or not _HUB_NAME.fullmatch(self.name):
            raise LumoraError(
                f"there is no folder {self.name!r}: give a model's folder, or its name on the "
                "Hugging Face Hub, such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        self.is_remote = True
        self.folder = _cached(self.name) or _download(self.name, _SMALL_FILES)

    @cached_property
    def config(self) -> Settings:
        return Settings.read(self.folder / "config.json")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder)

    def eos_ids(self) -> frozenset[int]:
        # Checkpoints disagree on where the token that ends a turn is listed, so all of them count.
        ids = []
        for file in ("config.json", "generation_config.json"):
            ids += Settings.read(self.folder / file, optional=True).token_ids("eos_token_id")
        if (self.folder / "tokenizer.json").exists() and self.tokenizer.eos_id is not None:
            ids.append(self.tokenizer.eos_id)
        return frozenset(ids)

    def fetch(self, *files: str) -> None:
        """Have those of these small files that the checkpoint holds in its folder."""
        if self.is_remote and (absent := [x for x in files if not (self.folder / x).exists()]):
            _download(self.name, absent, revision=self.folder.name)

    def weight_files(self) -> dict[Path, list[str] | None]:
        """Each weight file, with the tensors that the index places in it (None: all it has)."""
        files = _weight_files(self.folder)
        if self.is_remote and (absent := [path for path in files if not path.exists()]):
            names = [path.relative_to(self.folder).as_posix() for path in absent]
            _download(self.name, names, revision=self.folder.name)
        if self.folder / _WEIGHTS in files and not (self.folder / _WEIGHTS).exists():
            raise LumoraError(
                f"{self.name} has no {_WEIGHTS}: restore the file, or, if the weights are in "
                "another format, save them as safetensors with Transformers' save_pretrained"
            )
        return files


def _weight_files(folder: Path) -> dict[Path, list[str] | None]:
    if not (folder / _INDEX).exists():
        return {folder / _WEIGHTS: None}
    index = Settings.read(folder / _INDEX).section("weight_map")
    shards: dict[Path, list[str]] = {}
    for tensor, file in index.values.items():
        inside = isinstance(file, str) and not Path(file).anchor and ".." not in Path(file).parts
        index.expect(inside, tensor, "the name of a file in the model's folder")
        shards.setdefault(folder / file, []).append(tensor)
    return dict(shards)


def _cached(name: str) -> Path | None:
    """The model's folder in the cache, if an earlier download was complete."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = [folder / "tokenizer.json", folder / "tokenizer_config.json", *_weight_files(folder)]
    return folder if all(path.exists() for path in needed) else None


def _download(name: str, files: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=files, revision=revision))
    except errors.GatedRepoError as error:
        raise LumoraError(
            f"{name} is gated: accept its terms at https://huggingface.co/{name}, "
            "then sign in with `hf auth login`"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise LumoraError(
            f"{name} is neither a folder nor a model on the Hugging Face Hub: check the spelling, "
            "or sign in with `hf auth login` if it is private"
        ) from error
    except Exception as error:  # The Hub's client lets its transports' own errors through.
        cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        raise LumoraError(
            f"{name} is not a folder, and could not be downloaded ({cause}): check the name, "
            "the network and the free disk space"
        ) from error
