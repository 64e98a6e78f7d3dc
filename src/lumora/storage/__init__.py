"""How bytes reach the disk and come back: atomic writes, mapped files, and the cache.

`lumora.formats` says what the bytes mean. docs/extending.md describes the names below.
"""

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

__all__ = ["atomic_write", "flush", "write_errors_explained"]
__all__ += ["MappedFile", "base_array", "is_from_file", "map_file"]
__all__ += ["SourceArray", "code_version", "derived_weights", "digest", "remembered"]
__all__ += ["cache_entry", "map_if_intact", "seal"]
__all__ += ["cache_folder", "cache_usage", "clear_cache", "unproven_weights"]
__all__ += ["cached_file", "file_origin", "mapped_file", "read_cached_json", "write_cached_json"]
