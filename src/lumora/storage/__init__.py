"""How bytes reach the disk and come back: atomic writes, mapped files, and the cache."""

from lumora.storage.atomic import atomic_write, flush, write_errors_explained
from lumora.storage.cache import (
    cache_entry,
    cached_file,
    code_version,
    digest,
    read_cached_json,
    write_cached_json,
)
from lumora.storage.cleanup import cache_usage, clear_cache, unproven_weights
from lumora.storage.location import cache_folder
from lumora.storage.mapping import (
    MappedFile,
    base_array,
    file_origin,
    is_from_file,
    map_file,
    mapped_file,
    remembered,
)
from lumora.storage.weight_cache import SourceArray, derived_weights, map_if_intact, seal

__all__ = [
    "MappedFile",
    "SourceArray",
    "atomic_write",
    "base_array",
    "cache_entry",
    "cache_folder",
    "cache_usage",
    "cached_file",
    "clear_cache",
    "code_version",
    "derived_weights",
    "digest",
    "file_origin",
    "flush",
    "is_from_file",
    "map_file",
    "map_if_intact",
    "mapped_file",
    "read_cached_json",
    "remembered",
    "seal",
    "unproven_weights",
    "write_cached_json",
    "write_errors_explained",
]
