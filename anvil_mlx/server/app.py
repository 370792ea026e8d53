"""The routes."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ..errors import ContextOverflowError
from . import guards
from .dialects import anthropic, openai_responses
from .dialects.exchange import Exchange, Json
from .dialects.openai_chat import ChatCompletion
from .dialects.openai_text import TextCompletion
from .failures import CLIENT_GONE, HttpError, as_http_error
from .jobs import Job
from .metrics import Metrics
from .models import Models
from .reply import Reply

MAX_QUEUED = 256

DIALECTS: dict[str, Callable[[Any], Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/responses": openai_responses.Response,
    "/v1/messages": anthropic.Messages,
}


class App:
    """An ASGI application. `public` says that it listens beyond loopback."""

    def __init__(self, models: Models, api_key: str | None = None, public: bool = False) -> None:
        self.models, self.metrics = models, Metrics(models)
        self.stopping = False
        self._jobs: set[Job] = set()
        self._api_key, self._public = api_key, public
        self._routes = Starlette(
            routes=[
                *(Route(path, self._generate, methods=["POST"]) for path in DIALECTS),
                Route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
                Route("/v1/models", self._list_models),
                Route("/v1/models/{name:path}", self._show_model),
                Route("/health", self._health),
                Route("/metrics", self._prometheus),
                Route("/slots", self._slots),
            ],
            exception_handlers={HTTPException: self._no_route},
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            guards.check_caller(request, self._api_key, self._public)
        except HttpError as error:
            await self._refusal(request, error)(scope, receive, send)
        else:
            await self._routes(scope, receive, send)

    def stop(self) -> None:
        self.stopping = True
        for job in list(self._jobs):
            job.cancel()

    def _refusal(self, request: Request, error: HttpError) -> Response:
        path = request.scope["path"]
        self.metrics.record(path if path in DIALECTS else "other", error.status, "", None, None)
        dialect = anthropic.Messages if path.startswith("/v1/messages") else Exchange
        headers = {"Retry-After": "1"} if error.status == 429 else None
        return JSONResponse(dialect.error_body(error), error.status, headers)

    async def _read(self, request: Request, dialect: Callable[[Any], Exchange]) -> Exchange:
        try:
            body = await guards.read_body(request)
        except ClientDisconnect:
            raise HttpError(CLIENT_GONE, "The client left.") from None
        return await run_in_threadpool(lambda: dialect(guards.parse_json(body)))

    async def _generate(self, request: Request) -> Any:
        try:
            exchange = await self._read(request, DIALECTS[request.scope["path"]])
            if len(self._jobs) >= MAX_QUEUED + self.models.slots:
                raise HttpError(429, f"{MAX_QUEUED} requests are waiting already. Try again soon.")
        except Exception as error:
            return self._refusal(request, as_http_error(error))
        self._jobs.add(job := Job(exchange, self.models))

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                await Reply(exchange, self.metrics, scope, receive, send).run(job)
            finally:
                self._jobs.discard(job)

        return respond

    async def _count_tokens(self, request: Request) -> Response:
        def count(exchange: Exchange) -> int:
            messages, wishes = exchange.read()
            with self.models.using(exchange.body.model) as served:
                try:
                    return len(
                        served.template.encode(
                            served.with_system(messages), wishes.tools, wishes.template_variables
                        ).tokens
                    )
                except ContextOverflowError as error:  # far too long to count, so an estimate
                    return error.prompt_tokens

        try:
            exchange = await self._read(request, anthropic.Messages)
            return JSONResponse({"input_tokens": await run_in_threadpool(count, exchange)})
        except Exception as error:
            return self._refusal(request, as_http_error(error))

    def _describe(self, name: str) -> Json:
        """With the fields of both OpenAI's and Anthropic's lists."""
        served = self.models.loaded.get(name)
        ctx = {"context_length": served.engine.info.ctx} if served else {}
        openai = {"object": "model", "created": 0, "owned_by": "anvil"}
        claude = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "display_name": name}
        return {"id": name} | openai | claude | ctx

    async def _list_models(self, request: Request) -> Response:
        models = list(map(self._describe, self.models.names()))
        return JSONResponse({"object": "list", "data": models, "has_more": False})

    async def _show_model(self, request: Request) -> Response:
        try:
            return JSONResponse(self._describe(self.models.name_for(request.path_params["name"])))
        except HttpError as error:
            return self._refusal(request, error)

    async def _health(self, request: Request) -> Response:
        well = all(model["healthy"] for model in self.metrics.live()["models"])
        status = "stopping" if self.stopping else "ok" if well else "engine stopped"
        return JSONResponse({"status": status}, 200 if status == "ok" else 503)

    async def _prometheus(self, request: Request) -> Response:
        return Response(self.metrics.prometheus(), media_type=CONTENT_TYPE_LATEST)

    async def _slots(self, request: Request) -> Response:
        return JSONResponse(self.metrics.live())

    async def _no_route(self, request: Request, error: Any) -> Response:
        message = f"{error.detail}: Anvil has no {request.method} {request.scope['path'][:99]}."
        return self._refusal(request, HttpError(error.status_code, message))
