"""Resolves a model's name to GGUF files: a path, its shards, or `repository:Q4_K_M` on the Hub."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from lumora.errors import LumoraError
from lumora.models.checkpoints import hub

MAGIC = b"GGUF"
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_TAGGED = re.compile(r"(?:hf\.co/|huggingface\.co/)?(\w[\w.-]*/[\w.-]+):([\w./-]+)", re.ASCII)
# Files under these tags are mostly of types that are refused, and not worth their download.
_NOT_IMPLEMENTED = re.compile(r"(UD-)?(IQ[123]_|IQ4_XS|Q[12]_0|TQ\d_|MXFP4)\w*", re.IGNORECASE)


def locate(name_or_path: str | os.PathLike[str]) -> list[Path] | None:
    """The shards in order, fetched if need be. None if the name is not that of a GGUF model."""
    name = os.fspath(name_or_path)
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        is_gguf = path.suffix == ".gguf" or first_bytes(path).startswith(MAGIC)
        return [path.with_name(shard) for shard in _shards(path.name)] if is_gguf else None
    if os.path.isdir(path):
        return None
    if isinstance(name_or_path, str) and (tagged := _TAGGED.fullmatch(name)):
        return _from_hub(tagged[1], tagged[2])
    if path.suffix == ".gguf":
        raise LumoraError(
            f"there is no file {name!r}: give a GGUF file's path, or a repository on the "
            "Hugging Face Hub with the type after a colon, as in owner/model-GGUF:Q4_K_M"
        )
    return None


def first_bytes(path: Path) -> bytes:
    """Enough of the file to hold GGUF's magic number and version."""
    try:
        with path.open("rb") as file:
            return file.read(8)
    except OSError as error:
        raise LumoraError(
            f"{path} cannot be read ({error.strerror}): restore it, or check its permissions"
        ) from error


def _shards(file: str) -> list[str]:
    """The names of all shards, given the name of one."""
    if not (shard := _SHARD.search(file)) or not int(shard[2]):
        return [file]
    stem, count = file[: shard.start()], int(shard[2])
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def _from_hub(repository: str, tag: str) -> list[Path]:
    if _NOT_IMPLEMENTED.fullmatch(tag):
        raise LumoraError(
            f"the type {tag} is not implemented: choose another, such as {repository}:Q4_K_M"
        )
    for folder in hub.snapshots(repository):
        cached = [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]
        found = _matching(cached, tag)
        if len(found) == 1 and all((folder / shard).is_file() for shard in found[0]):
            return [folder / shard for shard in found[0]]
    files = [file for file in hub.published(repository) if file.endswith(".gguf")]
    if not files:
        raise LumoraError(f"{repository} has no GGUF files: leave :{tag} out")
    if len(found := _matching(files, tag)) != 1:
        choices = ", ".join(shards[0] for shards in found or _shards_by_model(files))
        raise LumoraError(
            f"{repository} has {len(found) or 'no'} files for {tag}: after the colon, "
            f"put the type or the whole name of one of {choices}"
        )
    folder = hub.download(repository, found[0])
    return [folder / shard for shard in found[0]]


def _shards_by_model(files: Iterable[str]) -> list[list[str]]:
    """A model that is published both whole and split counts once. Projectors are left out."""
    stems = {_SHARD.sub(".gguf", file): _shards(file) for file in sorted(files)}
    return [shards for stem, shards in stems.items() if "mmproj" not in stem.lower()]


def _matching(files: list[str], tag: str) -> list[list[str]]:
    if tag in files:
        return [_shards(tag)]
    word = re.compile(rf"(^|[-._]){re.escape(tag)}[-.]", re.IGNORECASE)
    return [shards for shards in _shards_by_model(files) if word.search(Path(shards[0]).name)]
