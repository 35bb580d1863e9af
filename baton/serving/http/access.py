"""The dependencies that check a request's key and its `Host`."""

from dataclasses import dataclass

from fastapi import Request
from fastapi.security import HTTPBearer

from baton.runtime.access import Keys, Scope


@dataclass(frozen=True)
class Access:
    """Who may call an app. Unless `any_host`, a route that no key guards answers only requests to loopback."""

    keys: Keys
    any_host: bool = False

    def check(self, scope: Scope, request: Request) -> None:
        headers = request.headers
        if not self.any_host:
            self.keys.check_host(scope, headers.get("Host"))
        # Anthropic's clients send their key in a header of its own.
        authorization = headers.get("Authorization") or f"Bearer {headers.get('X-Api-Key', '')}"
        self.keys.check(scope, authorization.encode())


class RequiredKey(HTTPBearer):
    """A dependency that refuses a request without the key of its scope."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scheme_name="key", description="Needed where the service has keys set.")
        self._scope = scope

    async def __call__(self, request: Request) -> None:
        request.app.state.access.check(self._scope, request)


async def check_host(request: Request) -> None:
    """The dependency of routes that need no key."""
    request.app.state.access.check(Scope.OPEN, request)
