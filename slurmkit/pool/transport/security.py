"""dask's TLS settings. Importing this imports dask."""

from __future__ import annotations

import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from distributed import Security

T = TypeVar("T")


def _tidily(operation: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Run a TLS operation.

    From OpenSSL 3.4, Python leaves a broken pipe in the thread's queue of errors (CPython issue 148594). Every healthy
    connection that the thread then waits on would be closed as broken too.
    """
    try:
        return operation(*args, **kwargs)
    except OSError as error:
        if not isinstance(error, ssl.SSLError):
            with suppress(ssl.SSLError):  # raising one of these is what empties the queue
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("")
        raise


class _Socket(ssl.SSLSocket):
    def do_handshake(self, *args: Any, **kwargs: Any) -> None:
        _tidily(super().do_handshake, *args, **kwargs)

    def read(self, *args: Any, **kwargs: Any) -> bytes:
        return _tidily(super().read, *args, **kwargs)

    def send(self, *args: Any, **kwargs: Any) -> int:
        return _tidily(super().send, *args, **kwargs)


def _with_our_socket(arguments: dict[str, Any]) -> dict[str, Any]:
    arguments["ssl_context"].sslsocket_class = _Socket
    return arguments


class _Security(Security):
    def get_connection_args(self, role: str) -> dict[str, Any]:
        return _with_our_socket(super().get_connection_args(role))  # type: ignore[no-untyped-call]

    def get_listen_args(self, role: str) -> dict[str, Any]:
        return _with_our_socket(super().get_listen_args(role))  # type: ignore[no-untyped-call]


def make_security(key_file: str) -> Security:
    """The file has each role's key and certificate, so none from a user's configuration is used."""
    return _Security(  # type: ignore[no-untyped-call]
        require_encryption=True,
        tls_ca_file=key_file,
        tls_client_cert=key_file,
        tls_client_key=key_file,
        tls_scheduler_cert=key_file,
        tls_scheduler_key=key_file,
        tls_worker_cert=key_file,
        tls_worker_key=key_file,
        tls_min_version=ssl.TLSVersion.TLSv1_3,
        tls_max_version=ssl.TLSVersion.TLSv1_3,
    )
