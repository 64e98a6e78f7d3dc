"""API keys, and whether each may deploy or only call. Only a key's hash is stored."""

import hashlib
import secrets
import sqlite3
import time
from typing import Any, NamedTuple

from lumora.errors import LumoraError
from lumora.serve.database import durable_transaction


class Caller(NamedTuple):
    """Who sent a request. `id` is unique while the server runs, whereas a name can be reused."""

    name: str
    may_deploy: bool
    id: int


ANONYMOUS = Caller("anonymous", may_deploy=True, id=0)
_API_KEY = Caller("api-key", may_deploy=False, id=-1)
_ADMIN_KEY = Caller("admin-key", may_deploy=True, id=-2)


def _hash(key: str) -> str:
    # A stored key is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(key.encode()).hexdigest()


def check_key(key: str) -> str:
    """Return the key without surrounding white space, if it can go in an HTTP header."""
    key = key.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise LumoraError("a key must be printable ASCII, and not empty: check how it was copied")
    return key


class KeyStore:
    """The keys in the database, and the two from the command line, which are never stored."""

    def __init__(
        self, database: sqlite3.Connection, api_key: str | None = None, admin_key: str | None = None
    ) -> None:
        given = ((api_key, _API_KEY), (admin_key, _ADMIN_KEY))
        self._fixed = {_hash(check_key(key)): caller for key, caller in given if key is not None}
        self._database = database
        self._ids: dict[str, int] = {}  # For the stored keys that have been seen, by hash.

    def are_required(self) -> bool:
        """A revoked key counts, so that revoking the last one does not leave the server open."""
        return bool(self._fixed or self._database.execute("SELECT 1 FROM keys").fetchone())

    def look_up(self, key: str) -> Caller | None:
        query = "SELECT name, may_deploy FROM keys WHERE hash = ?"
        if (hashed := _hash(key)) in self._fixed:
            return self._fixed[hashed]
        if (row := self._database.execute(query, [hashed]).fetchone()) is None:
            return None
        name, may_deploy = row
        return Caller(name, bool(may_deploy), self._ids.setdefault(hashed, len(self._ids) + 1))

    def add(self, name: str, may_deploy: bool) -> str:
        if not (0 < len(name) <= 64 and name.isprintable()):
            raise LumoraError("a key's name must be 1 to 64 printable characters")
        reserved = [caller.name for caller in (ANONYMOUS, _API_KEY, _ADMIN_KEY)]
        key = f"lm-{secrets.token_urlsafe(32)}"
        with durable_transaction(self._database):
            if name in reserved + [row["name"] for row in self.rows() if not row["revoked"]]:
                raise LumoraError(f"the name {name!r} is taken: choose another, or revoke that key")
            row = name, _hash(key), may_deploy, time.time()
            self._database.execute("REPLACE INTO keys VALUES (?, ?, ?, ?)", row)
        return key

    def revoke(self, name: str) -> None:
        with durable_transaction(self._database):
            if name not in [row["name"] for row in self.rows()]:
                raise LumoraError(f"there is no key {name!r}: see `lumora keys`")
            self._database.execute("UPDATE keys SET hash = NULL WHERE name = ?", [name])

    def rows(self) -> list[dict[str, Any]]:
        found = self._database.execute("SELECT name, may_deploy, hash FROM keys ORDER BY created")
        return [
            {"name": name, "right": "deploy" if may_deploy else "call", "revoked": hashed is None}
            for name, may_deploy, hashed in found
        ]
