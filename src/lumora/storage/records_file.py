"""The cache's SQLite file of tuning records: where it is, and whether it is Lumora's."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from lumora.errors import LumoraError
from lumora.storage.ownership import RECORDS, cache_folder

# Every version of the schema has these in its table `winners`, which proves whose file it is.
_OWN_COLUMNS = {"region", "machine", "schedule", "as_written", "spent"}
BUSY_SECONDS = 60  # How long to wait while another process is writing.


@contextmanager
def sqlite_errors_explained() -> Iterator[None]:
    """Turn a locked, read-only or full database into a clear error."""
    try:
        yield
    except sqlite3.OperationalError as error:
        problem = f"cannot use the records in {cache_folder()} ({error})"
        raise LumoraError(f"{problem}: set LUMORA_CACHE to a writable folder") from error


def default_path() -> Path:
    return cache_folder() / RECORDS / "records.sqlite"


def holds_records(path: Path) -> bool:
    """Whether this is provably Lumora's database, even if it is cut short."""
    if not path.is_file():
        return False
    try:
        with (
            sqlite_errors_explained(),
            closing(sqlite3.connect(path, timeout=BUSY_SECONDS)) as database,
        ):
            # This writes nothing. It lets SQLite read the schema of a damaged file.
            database.execute("PRAGMA writable_schema = ON")
            columns = {row[1] for row in database.execute("PRAGMA table_info(winners)")}
    except sqlite3.DatabaseError:
        return False
    return columns >= _OWN_COLUMNS
