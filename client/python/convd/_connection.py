"""Connections that can be pickled."""

from __future__ import annotations

import hashlib
import os
import weakref
from typing import Any

from convd import _native
from convd._types import Error

_open_connections: weakref.WeakValueDictionary[int, Connection]  # by id
_open_connections = weakref.WeakValueDictionary()


def _digest_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


class Connection(_native.Connection):
    """Its pickle holds the daemon's URL and a digest of the token, never the token."""

    def __init__(self, url: str | None, token: str | None, *timeouts: float | None) -> None:
        # libconvd's URL lacks the ?ca=FILE of a TLS URL.
        configured_url = os.environ.get("CONVD_URL") if url is None else url
        self.url = configured_url or self.get_url()
        token = os.environ.get("CONVD_TOKEN", "") if token is None else token
        self._identity = (self.url, _digest_token(token))
        _open_connections[id(self)] = self

    def close(self) -> None:
        _open_connections.pop(id(self), None)
        super().close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_connection, self._identity


def _restore_connection(url: str, token_digest: str) -> Connection:
    for reference in _open_connections.valuerefs():
        connection = reference()
        if connection and connection._identity == (url, token_digest):
            return connection
    for token in ("", os.environ.get("CONVD_TOKEN", "")):
        if _digest_token(token) == token_digest:
            return Connection(url, token, None, None)
    raise Error(
        f"cannot unpickle a model of {url}: a pickle does not contain the token, so set "
        "CONVD_TOKEN to it, or connect with it first",
        "unauthenticated",
    )
