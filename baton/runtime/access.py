"""Who may call what, and TLS. One key is for generation, another for control, and neither stands in for the other.

Keys and certificates are named by the environment, never by a flag or a config, so that no process list or checkpoint
holds one.
"""

import contextlib
import hmac
import os
import re
import ssl
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Self

import grpc

from baton.errors import BatonError, Code
from baton.runtime import addresses


class Scope(Enum):
    """What a route or an RPC lets its caller do, which decides the key that it needs."""

    OPEN = auto()  # Health checks and pages without data need no key.
    WATCH = auto()  # Status and metrics accept the API key or the control key.
    GENERATION = auto()
    CONTROL = auto()


VARIABLES = {Scope.GENERATION: "BATON_API_KEY", Scope.CONTROL: "BATON_CONTROL_KEY"}
_RPC_SCOPES = {
    "/grpc.health.": Scope.OPEN,
    "/grpc.reflection.": Scope.WATCH,
    "/baton.v1.Rollout/Status": Scope.WATCH,
    "/baton.v1.Rollout/Generate": Scope.GENERATION,
    "/baton.v1.Rollout/Abort": Scope.GENERATION,
}


def scope_of_rpc(path: str) -> Scope:
    """An RPC that is not listed needs the control key, so that a new one is never open by oversight."""
    return next((scope for start, scope in _RPC_SCOPES.items() if path.startswith(start)), Scope.CONTROL)


@dataclass(frozen=True, repr=False)
class Keys:
    """The API key and the control key, each None if it is not set."""

    generation: str | None = None
    control: str | None = None

    @classmethod
    def from_environment(cls) -> Self:
        keys = cls(*(_checked(_read(name), name) for name in VARIABLES.values()))
        if keys.control and keys.control == keys.generation:
            raise ValueError(f"{' and '.join(VARIABLES.values())} must differ, or whoever generates has control")
        return keys

    @classmethod
    def of_caller(cls, key: str | None) -> Self:
        return cls(_checked(key, "key"), key) if key else cls.from_environment()

    def for_scope(self, scope: Scope) -> str | None:
        return next(iter(self._accepted[scope]), None)

    def unset(self, scopes: Collection[Scope] = VARIABLES) -> list[str]:
        return [name for scope, name in VARIABLES.items() if scope in scopes and not self.for_scope(scope)]

    def check(self, scope: Scope, authorization: bytes) -> None:
        """Raises if `scope` requires an API key and the Authorization header does not hold that key."""
        accepted = self._accepted[scope]
        if not accepted:
            return
        kind, _, given = authorization.partition(b" ")
        matches = [key for key in self._accepted[Scope.WATCH] if hmac.compare_digest(key.encode(), given.strip())]
        if kind.lower() == b"bearer" and set(matches) & set(accepted):
            return
        wanted = VARIABLES.get(scope, " or ".join(VARIABLES.values()))
        if matches and kind.lower() == b"bearer":
            raise BatonError(f"this call needs the other key, {wanted}", Code.FORBIDDEN)
        problem = "the key is wrong" if given else "no key was given"
        raise BatonError(f"{problem}; send {wanted} as `Authorization: Bearer KEY`", Code.UNAUTHENTICATED)

    def check_host(self, scope: Scope, host_header: str | None) -> None:
        """Raises if no key guards `scope` and the request is addressed to a host other than loopback.

        A web page can make its own name resolve to 127.0.0.1, but its requests still carry that name.
        """
        if self._accepted[Scope.WATCH if scope is Scope.OPEN else scope]:
            return
        if host_header is not None and not addresses.names_loopback(host_header):
            raise BatonError(
                f"without a key, the Host must be localhost or a loopback address, not {host_header[:100]!r}; "
                "set the keys, or pass --insecure (in a config, listen.insecure: true)",
                Code.FORBIDDEN,
            )

    def require_for(self, address: str, scopes: Collection[Scope], insecure: bool) -> None:
        """Refuses to serve generation or control calls beyond loopback without their key, unless `insecure`."""
        missing = self.unset(scopes)
        if missing and not insecure and not addresses.is_loopback(address):
            raise ValueError(
                f"{address} is beyond loopback, and anybody could call it; set {' and '.join(missing)}, "
                "or pass --insecure (in a config, listen.insecure: true)"
            )

    @cached_property
    def _accepted(self) -> dict[Scope, list[str]]:
        keys = {Scope.GENERATION: self.generation, Scope.CONTROL: self.control}
        return {scope: [key for own, key in keys.items() if key and scope in (own, Scope.WATCH)] for scope in Scope}


def _read(variable: str) -> str | None:
    """Falls back on the file that `<variable>_FILE` names, as Docker and Kubernetes secrets need."""
    environment = environment_with_keys()
    path = environment.get(f"{variable}_FILE")
    if environment.get(variable) or not path:
        return environment.get(variable)
    try:
        key = Path(path).read_text().strip()
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{variable}_FILE: {error}") from None
    if not key:  # An empty key would leave the service open.
        raise ValueError(f"{variable}_FILE: {path} is empty")
    return key


def _checked(key: str | None, name: str) -> str | None:
    if key and not re.fullmatch(r"[!-~]{1,1024}", key):
        raise ValueError(f"{name} must be at most 1024 ASCII characters, with no spaces or line breaks")
    return key or None


_CERTIFICATE = "BATON_TLS_CERT"
_KEY = "BATON_TLS_KEY"
_ROOTS = "BATON_TLS_CA"
_SECRET_PREFIXES = (*VARIABLES.values(), _KEY)
_withheld: dict[str, str] | None = None  # While keys are withheld, this holds their variables.


@contextlib.contextmanager
def keys_withheld() -> Iterator[None]:
    """Takes the keys out of the environment, so that no program which a user's code starts here inherits them.

    Baton's own clients and listeners still find them.
    """
    global _withheld
    if _withheld is not None:
        yield
        return
    _withheld = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_SECRET_PREFIXES)}
    try:
        yield
    finally:
        os.environ.update(_withheld)
        _withheld = None


def set_keys(keys: Mapping[str, str]) -> None:
    """Sets these variables for this process and the services that it starts."""
    (os.environ if _withheld is None else _withheld).update(keys)


def environment_with_keys() -> dict[str, str]:
    """Returns the environment for one of Baton's own services."""
    return {**os.environ, **(_withheld or {})}


def environment_without_keys() -> dict[str, str]:
    """Returns the environment for a process that may run what a model wrote. It names no key and no key's file."""
    return without_keys(os.environ)


def key_files() -> list[Path]:
    """Returns the files that this process was told hold keys."""
    environment = environment_with_keys()
    names = [_KEY, *(f"{variable}_FILE" for variable in VARIABLES.values())]
    return [Path(environment[name]) for name in names if environment.get(name)]


def without_keys(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not name.startswith(_SECRET_PREFIXES)}


def server_files() -> tuple[str, str] | None:
    certificate = os.environ.get(_CERTIFICATE)
    key = environment_with_keys().get(_KEY)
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
    files = server_files()
    if files is None:
        return None
    certificate, key = (Path(file).read_bytes() for file in files)
    return grpc.ssl_server_credentials([(key, certificate)])


def channel_credentials() -> grpc.ChannelCredentials | None:
    """Without a CA, a process trusts its own certificate, so a fleet can share one certificate."""
    variable = _ROOTS if os.environ.get(_ROOTS) else _CERTIFICATE
    roots = os.environ.get(variable)
    if not roots:
        return None
    try:
        return grpc.ssl_channel_credentials(None if roots == "system" else Path(roots).read_bytes())
    except OSError as error:
        raise ValueError(f"{variable}: cannot read {roots}: {error.strerror}") from None
