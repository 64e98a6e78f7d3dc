"""Data folders that already hold deployments, so that a test need not compile each version."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from lumora.serve import database
from lumora.serve.catalog import MODEL_FILE, Catalog

# Lumora's first release wrote this folder; only its compiled caches were left out. Version N of
# `scale` multiplies `x` by N. Five were uploaded, and three rollbacks left version 2 live. The keys
# are `lm-example-NAME`, for `deployer`, `caller` and `revoked`.
ROLLED_BACK = Path(__file__).parents[1] / "fixtures" / "service-v1-rolled-back"


def store(data, **counts):
    """Give each named deployment that many of `scale`'s versions, as if they had been uploaded."""
    uri = f"{(ROLLED_BACK / 'service.db').as_uri()}?immutable=1"
    with closing(sqlite3.connect(uri, uri=True)) as old:
        rows = old.execute("SELECT folder, description FROM versions ORDER BY version").fetchall()
    with closing(database.connect(data)) as stored:
        catalog = Catalog(stored, data)
        for name, count in counts.items():
            for source, description in rows[:count]:
                with catalog.new_folder() as folder:
                    shutil.copy(ROLLED_BACK / "deployments" / source / MODEL_FILE, folder)
                    catalog.add(name, folder, json.loads(description))
