"""`baton view`: serves the run page on loopback, and reads the runs' folders as the page asks."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.responses import HTMLResponse

from baton.errors import invalid
from baton.runtime.access import Keys, Scope
from baton.serving.http.app import create_app, router_for
from baton.serving.http.listener import http_listener
from baton_trainer.run.page.document import as_json, document
from baton_trainer.run.page.groups import Kind
from baton_trainer.run.page.lanes import lanes_of
from baton_trainer.run.page.overview import ShownRun, overview_of, shown_runs

_MAX_SEARCH_CHARACTERS = 1000

_router = router_for(Scope.OPEN)


def _runs(request: Request) -> Sequence[ShownRun]:
    runs: Sequence[ShownRun] = request.app.state.runs
    return runs


Runs = Annotated[Sequence[ShownRun], Depends(_runs)]


def _run(runs: Runs, run: int) -> ShownRun:
    if not 0 <= run < len(runs):
        raise invalid(f"run: there is no run {run}")
    return runs[run]


OneRun = Annotated[ShownRun, Depends(_run)]


@_router.get("/")
def page(runs: Runs) -> Response:
    return HTMLResponse(document(runs), headers={"Content-Security-Policy": "frame-ancestors 'none'"})


@_router.get("/stamp")
def stamp(runs: Runs) -> Response:
    return _json([run.stamp() for run in runs])


@_router.get("/overview")
def overview(runs: Runs) -> Response:
    with _reading():
        return _json(overview_of(runs))


@_router.get("/timeline")
def timeline(shown: OneRun) -> Response:
    with _reading():
        return _json(lanes_of(shown.run_dir))


@_router.get("/step")
def groups_of_step(shown: OneRun, kind: Kind, step: int) -> Response:
    with _reading():
        return _json(shown.groups[kind].listed(step))


@_router.get("/group")
def samples_of_group(shown: OneRun, kind: Kind, step: int, group: int) -> Response:
    with _reading():
        return _json(shown.groups[kind].opened(step, group))


@_router.get("/search")
def search(
    shown: OneRun,
    kind: Kind,
    text: Annotated[str, Query(min_length=1, max_length=_MAX_SEARCH_CHARACTERS)],
    before: int | None = None,
) -> Response:
    with _reading():
        return _json(shown.groups[kind].search(text, before))


def app_of(run_dirs: Sequence[Path]) -> FastAPI:
    return create_app("Baton run page", [_router], keys=Keys(), runs=shown_runs(run_dirs))


async def serve(run_dirs: Sequence[Path], port: int) -> None:
    async with http_listener(f"127.0.0.1:{port}", app_of(run_dirs), tls_if_set=False) as address:
        print(f"the run page: http://{address}/", flush=True)
        await asyncio.Event().wait()


def _json(content: object) -> Response:
    return Response(as_json(content), media_type="application/json", headers={"Cache-Control": "no-store"})


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise invalid(str(error)) from None
