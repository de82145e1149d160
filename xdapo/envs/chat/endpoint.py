"""The OpenAI-compatible server, on loopback. It answers only with a live episode's key."""

import asyncio
import json
import logging
import os
import resource
import secrets
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from aiohttp import web

from xdapo.envs.chat.completion import Completion
from xdapo.envs.chat.request import ChatRequest, RequestError, parse_request
from xdapo.envs.chat.session import Session

_HOST = "127.0.0.1"
_HEARTBEAT_S = 1.0
_MIN_BODY_BYTES = 2**20
_BODY_BYTES_A_TOKEN = 32

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Call:
    """A request's answer, and the connection that it was last asked for on."""

    answer: asyncio.Future[Completion]
    connection: web.BaseRequest | None  # None once the answer has been sent

    @property
    def is_abandoned(self) -> bool:
        if self.connection is None:
            return False
        return not self.connection.transport or self.connection.transport.is_closing()


@dataclass
class _Episode:
    session: Session
    calls: dict[str, list[_Call]] = field(default_factory=dict)  # by the digest of their body


class ChatEndpoint:
    """Serves `/v1/chat/completions` to the episodes that are running."""

    def __init__(self) -> None:
        self._episodes: dict[str, _Episode] = {}  # by key
        self._runner: web.ServerRunner | None = None
        self._starting = asyncio.Lock()
        self._overruled: set[str] = set()

    async def base_url(self) -> str:
        """Returns the server's address. The first call starts it, on a free port."""
        async with self._starting:
            if not self._runner or not self._runner.addresses:
                _prepare_process()
                server = web.Server(self._handle, access_log=None, auto_decompress=False)
                self._runner = web.ServerRunner(server, shutdown_timeout=_HEARTBEAT_S)
                await self._runner.setup()
                await web.TCPSite(self._runner, _HOST, 0, backlog=4096).start()
        return f"http://{_HOST}:{self._runner.addresses[0][1]}/v1"

    @contextmanager
    def serving(self, session: Session) -> Iterator[str]:
        """Gives an episode a key, which is good within the block."""
        key = f"sk-{secrets.token_urlsafe(24)}"
        self._episodes[key] = _Episode(session)
        try:
            yield key
        finally:
            del self._episodes[key]

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()
            self._runner = None

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        try:
            episode, route = self._episode_of(http), (http.method, http.path)
            if route == ("GET", "/v1/models"):
                model = {"id": "xdapo", "object": "model", "created": 0, "owned_by": "xdapo"}
                return web.json_response({"object": "list", "data": [model]})
            if route != ("POST", "/v1/chat/completions"):
                raise RequestError("only POST /v1/chat/completions is served", "not_found", 404)
            request = parse_request(await _read_body(http, episode.session.max_length))
            self._warn_of_overruled(request)
            call = _call_for(self._episode_of(http), request, http)  # it may have ended meanwhile
            return await _respond(call, request, http)
        except RequestError as error:
            return _error_response(error)
        except ConnectionError:  # the client has left, and its retry will get the answer
            return web.Response(status=499)

    def _episode_of(self, http: web.BaseRequest) -> _Episode:
        scheme, _, key = http.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or key not in self._episodes:
            raise RequestError("the key is not that of a running episode", "invalid_api_key", 401)
        return self._episodes[key]

    def _warn_of_overruled(self, request: ChatRequest) -> None:
        if (names := set(request.overruled) - self._overruled) and len(self._overruled) < 20:
            self._overruled |= names
            log.warning(
                "the agent's requests set %.200r, which is overruled: the config decides how the "
                "model is sampled",
                ", ".join(sorted(names)),
            )


async def _read_body(http: web.BaseRequest, max_length: int) -> bytes:
    most = max(_MIN_BODY_BYTES, _BODY_BYTES_A_TOKEN * max_length)
    too_large = RequestError(f"a request may have {most:,} bytes", "request_too_large", 413)
    if (http.content_length or 0) > most:
        raise too_large
    if http.headers.get("Expect", "").lower() == "100-continue":
        await http.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        http.writer.output_size = 0
    try:
        return await http.clone(client_max_size=most + 1).read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None


def _call_for(episode: _Episode, request: ChatRequest, http: web.BaseRequest) -> _Call:
    """Returns the call that a retry repeats, or else a new one.

    An equal request is a retry if the earlier one's client has left, or if its headers say so.
    Otherwise the agent wants a second sample.
    """
    idempotency_key = http.headers.get("Idempotency-Key", "")
    earlier = episode.calls.setdefault(request.digest + idempotency_key, [])
    call = next((call for call in earlier if call.is_abandoned), None)
    says_retry = idempotency_key or http.headers.get("X-Stainless-Retry-Count", "0") != "0"
    if not call and says_retry and earlier:
        call = earlier[-1]
    if not call:
        earlier.append(call := _Call(episode.session.submit(request), http))
    call.connection = http
    return call


async def _respond(call: _Call, request: ChatRequest, http: web.BaseRequest) -> web.StreamResponse:
    """Sends the answer. Until there is one it sends padding, so that no client's read times out."""
    response = web.StreamResponse()
    response.content_type = "text/event-stream" if request.streams else "application/json"
    while not (await asyncio.wait([call.answer], timeout=_HEARTBEAT_S))[0]:
        await response.prepare(http)
        await response.write(b": waiting\n\n" if request.streams else b" ")
    if call.answer.cancelled() or call.answer.exception():
        if not response.prepared:
            raise RequestError("the episode has ended", "episode_ended", 410)
        if http.transport:  # the status is sent, so only a broken connection can say it
            http.transport.abort()
        return response
    completion = call.answer.result()
    await response.prepare(http)
    await response.write_eof(
        completion.as_events(request) if request.streams else completion.as_json(request)
    )
    if call.connection is http:
        call.connection = None
    return response


def _error_response(error: RequestError) -> web.Response:
    body = {
        "message": str(error),
        "type": "invalid_request_error",
        "param": None,
        "code": error.code,
    }
    return web.Response(
        text=json.dumps({"error": body}), status=error.status, content_type="application/json"
    )


def _prepare_process() -> None:
    """Allows two sockets for each of many episodes, and keeps their requests away from a proxy."""
    with suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    proxies = urllib.request.getproxies()
    exempt = proxies.get("no", "")
    if proxies.keys() & {"http", "all"} and _HOST not in exempt.split(","):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{exempt},{_HOST}".strip(",")
