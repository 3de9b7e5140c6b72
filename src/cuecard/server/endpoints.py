"""An endpoint: its checks, its body, and its entry in the OpenAPI description."""

import asyncio
import inspect
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from importlib.metadata import version
from typing import Any, Literal

import msgspec
from starlette.requests import Request
from starlette.types import Receive

from cuecard.server.access import Limits
from cuecard.server.refusals import Refusal
from cuecard.server.visits import Json

_REFERENCE = "#/components/schemas/{name}"


@dataclass(frozen=True)
class Endpoint:
    """`handle` gets the visit, then the body if it `takes` one. Its docstring describes it."""

    method: Literal["GET", "POST", "DELETE"]
    path: str
    access: Literal["public", "customer", "owner"]
    handle: Callable[..., Awaitable[Any]]
    _: KW_ONLY
    takes: Any = None
    gives: Any = None  # its JSON answer
    streams: bool = False
    query: Sequence[str] = ()
    headers: Sequence[str] = ()


async def read_body(request: Request, kind: Any, limits: Limits) -> Any:
    too_large = Refusal(413, f"The request is over the limit of {limits.body_bytes:,} bytes.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limits.body_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.stall_seconds):
            async for piece in request.stream():
                body += piece
                if len(body) > limits.body_bytes:
                    raise too_large
        return msgspec.json.decode(body.removeprefix(BOM_UTF8), type=kind)
    except TimeoutError:
        raise Refusal(408, f"The body took over {limits.stall_seconds:g} seconds.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(400, f"The request's JSON cannot be used: {error}") from None


@contextmanager
def until_disconnect(receive: Receive) -> Iterator[None]:
    """Cancel the block, quietly, if the client goes away."""
    task, gone = asyncio.current_task(), False
    assert task

    async def watch() -> None:
        nonlocal gone
        while (await receive())["type"] != "http.disconnect":
            pass
        gone = task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    except asyncio.CancelledError:
        if not gone or task.uncancel():
            raise
    finally:
        watcher.cancel()


def describe(endpoints: Sequence[Endpoint], root: str) -> Json:
    kinds = list({kind: 0 for e in endpoints for kind in (e.takes, e.gives) if kind})
    references, schemas = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
    content = {
        kind: {"application/json": {"schema": reference}}
        for kind, reference in zip(kinds, references, strict=True)
    }
    paths: dict[str, Json] = {}
    for endpoint in endpoints:
        path = endpoint.path.replace(":path", "")
        places = dict.fromkeys(endpoint.query, "query") | dict.fromkeys(endpoint.headers, "header")
        places |= {"id": "path"} if "{id}" in path else {}
        answer = content.get(endpoint.gives, {})
        stream: Json = {"text/event-stream": {}} if endpoint.streams else {}
        summary, _, details = inspect.cleandoc(endpoint.handle.__doc__ or "").partition("\n\n")
        paths.setdefault(path, {})[endpoint.method.lower()] = operation = {
            "operationId": endpoint.handle.__name__,
            "summary": summary,
            "description": details,
            "tags": [endpoint.access],
            "security": [] if endpoint.access == "public" else [{"token": []}],
            "parameters": [
                {"name": name, "in": at, "required": at == "path", "schema": {"type": "string"}}
                for name, at in places.items()
            ],
            "responses": {
                "200": {"description": "Success", "content": answer | stream},
                "default": {"description": "An object whose `error` has a `message`"},
            },
        }
        if endpoint.takes:
            operation["requestBody"] = {"required": True, "content": content[endpoint.takes]}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Cuecard", "version": version("cuecard")},
        "servers": [{"url": root or "/"}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
