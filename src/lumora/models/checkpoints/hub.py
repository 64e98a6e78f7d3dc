"""The Hugging Face Hub and its cache. Only `published` and `download` touch the network."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lumora.errors import LumoraError

NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?", re.ASCII)


def listing(name: str, revision: str | None = None) -> list[str] | None:
    """Every file of the repository, if a download has left their list in the cache."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return [file.path for file in get_cached_repo_tree(name, revision=revision)]
    except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
        return None


def cached(name: str, file: str) -> Path | None:
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        path = try_to_load_from_cache(name, file)
    except errors.HFValidationError:
        return None
    return Path(path) if isinstance(path, str) else None


def snapshots(name: str) -> list[Path]:
    """The repository's folders in the cache, one for each revision, the latest download first."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    return sorted(folder.glob("*"), key=lambda path: -path.stat().st_mtime)


def lacking(name: str, folder: Path, files: list[str]) -> list[str]:
    """Those of `files` that are not in the cached `folder`, though the repository may hold them."""
    absent = [file for file in files if not (folder / file).exists()]
    listed = listing(name, folder.name) if absent else None
    return absent if listed is None else [file for file in absent if file in listed]


def download(name: str, files: list[str], revision: str | None = None) -> Path:
    """The repository's folder in the cache, with those of `files` that it holds."""
    from huggingface_hub import snapshot_download

    with _translating_errors(name):
        return Path(snapshot_download(name, allow_patterns=files, revision=revision))


def published(name: str) -> list[str]:
    """Every file that the repository holds now."""
    from huggingface_hub import HfApi

    with _translating_errors(name):
        return HfApi().list_repo_files(name)


@contextmanager
def _translating_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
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
