"""Optional TLS, set by the environment for every listener and every channel of a process."""

import os
import ssl
from pathlib import Path

import grpc

_CERTIFICATE, _KEY, _ROOTS = "BATON_TLS_CERT", "BATON_TLS_KEY", "BATON_TLS_CA"


def server_files() -> tuple[str, str] | None:
    """The paths of the certificate chain and its private key, checked to be a pair."""
    certificate, key = os.environ.get(_CERTIFICATE), os.environ.get(_KEY)
    if not certificate and not key:
        return None
    if not certificate or not key:
        raise ValueError(f"set both {_CERTIFICATE} and {_KEY}, or neither")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ValueError(f"{_CERTIFICATE} and {_KEY} must name a PEM certificate and its key: {error}") from None
    return certificate, key


def server_credentials() -> grpc.ServerCredentials | None:
    if (files := server_files()) is None:
        return None
    certificate, key = (Path(each).read_bytes() for each in files)
    return grpc.ssl_server_credentials([(key, certificate)])


def channel_credentials() -> grpc.ChannelCredentials | None:
    """Without an authority, a process trusts its own certificate, as a fleet that shares one needs."""
    variable = _ROOTS if os.environ.get(_ROOTS) else _CERTIFICATE
    if not (roots := os.environ.get(variable)):
        return None
    try:
        return grpc.ssl_channel_credentials(None if roots == "system" else Path(roots).read_bytes())
    except OSError as error:
        raise ValueError(f"{variable}: cannot read {roots}: {error.strerror}") from None
