"""How bytes reach the disk and come back: atomic writes, mapped files, and the cache.

`lumora.formats` says what the bytes mean. docs/extending.md describes the names below.
"""

from lumora.storage.atomic import atomic_write, flush, write_errors_explained
from lumora.storage.cache import cache_entry, code_version, digest
from lumora.storage.cleanup import cache_usage, clear_cache, unproven_weights
from lumora.storage.mapping import (
    MappedFile,
    base_array,
    cached_from_files,
    is_from_file,
    map_file,
    release_pages,
)
from lumora.storage.ownership import cache_folder
from lumora.storage.weight_cache import SourceArray, derived_weights, map_if_intact, seal

__all__ = ["atomic_write", "flush", "write_errors_explained"]
__all__ += ["MappedFile", "base_array", "is_from_file", "map_file", "release_pages"]
__all__ += ["SourceArray", "cached_from_files", "code_version", "derived_weights", "digest"]
__all__ += ["cache_entry", "map_if_intact", "seal"]
__all__ += ["cache_folder", "cache_usage", "clear_cache", "unproven_weights"]
