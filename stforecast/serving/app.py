"""The routes, and their OpenAPI description."""

import asyncio
import json
from typing import Any

from anyio import CapacityLimiter, to_thread
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException as StarletteHTTPException
from starlette.requests import ClientDisconnect

from stforecast.errors import StorageError, UserError
from stforecast.reports.forecast_view import render_live_page
from stforecast.serving import bodies, schemas
from stforecast.serving.access import AccessMiddleware, create_error_response
from stforecast.serving.forecasts import UnknownLocationError
from stforecast.serving.health import get_health, get_live_status, list_problems
from stforecast.serving.metrics import MetricsMiddleware, create_registry
from stforecast.serving.page import encode_live_view, list_notices
from stforecast.serving.posted import forecast_posted_readings
from stforecast.serving.queries import MEDIA_TYPES, ForecastQuery
from stforecast.serving.report import ReportCache
from stforecast.serving.responses import HEADERS, EncodedBody, ResponseCache
from stforecast.serving.service import ForecastService, LiveState
from stforecast.storage.alerts import serialise_alerts
from stforecast.version import __version__

MAX_PENDING_POSTS = 8  # whose bodies are in memory
BODY_TIMEOUT = 30  # seconds
RETRY_HEADERS = {"Retry-After": "1"}
ERROR_STATUSES: dict[type[Exception], int] = {
    UnknownLocationError: 404,
    bodies.BodyTooLargeError: 413,
    bodies.UnsupportedBodyError: 415,
}


def create_app(service: ForecastService, token: str | None) -> FastAPI:
    """Return the ASGI application that answers from `service`."""
    app = FastAPIOffline(
        title="stforecast",
        version=__version__,
        description="Live traffic forecasts. With a token, send `Authorization: Bearer TOKEN`.",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},  # else the page contacts swagger.io
        responses={"4XX": {"model": schemas.Error}, "503": {"model": schemas.Error}},
    )
    settings, registry, cache = service.config.serve, create_registry(service), ResponseCache()
    pending_posts, post_thread = asyncio.Semaphore(MAX_PENDING_POSTS), CapacityLimiter(1)
    reports = ReportCache(service)

    def get_state() -> LiveState:
        if state := service.state:
            return state
        message = " ".join(["There is no forecast yet.", *list_problems(service)])
        raise HTTPException(503, message, RETRY_HEADERS)

    @app.get("/forecast", responses=schemas.FORECAST_RESPONSES, openapi_extra=schemas.GET_OPERATION)
    async def get_forecast(request: Request) -> Response:
        """The current model's forecast from the latest readings."""
        query, state = ForecastQuery.parse(request.query_params), get_state()
        if len(query.location) == 1 and query.is_default_json:
            body = EncodedBody.from_content(state.forecast.encode(query))  # only a small copy
        else:
            body = await cache.get_or_encode(state, query, lambda: state.forecast.encode(query))
        return body.create_response(request, MEDIA_TYPES[query.format])

    @app.post(
        "/forecast", responses=schemas.FORECAST_RESPONSES, openapi_extra=schemas.POST_OPERATION
    )
    async def post_forecast(request: Request) -> Response:
        """The current model's forecast from the readings in the body. Nothing is stored."""
        query = ForecastQuery.parse(request.query_params)
        model = service.state.forecast.model if service.state else service.model
        model = model or get_state().forecast.model
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        encoding = request.headers.get("content-encoding", "").strip().lower()
        if pending_posts.locked():
            message = f"{MAX_PENDING_POSTS} POST requests are pending, which is the limit."
            raise HTTPException(429, message, RETRY_HEADERS)

        def compute_response(body: bytes) -> bytes:
            readings = bodies.decode_body(body, media_type, encoding, settings.max_body_bytes)
            return forecast_posted_readings(service, model, readings).encode(query)

        async with pending_posts:
            body = await _read_body(request, settings.max_body_bytes)
            content = await to_thread.run_sync(compute_response, body, limiter=post_thread)
        return Response(content, headers=HEADERS, media_type=MEDIA_TYPES[query.format])

    @app.get("/alerts", responses={200: {"model": schemas.Alerts}})
    async def get_alerts(request: Request) -> Response:
        """The open sensor faults, and then the open `unusual_traffic` alerts."""
        state = get_state()

        def encode_alerts() -> bytes:
            alerts = serialise_alerts(state.open_alerts)
            return json.dumps(state.forecast.fields | {"alerts": alerts}).encode()

        body = await cache.get_or_encode(state, "alerts", encode_alerts)
        return body.create_response(request, MEDIA_TYPES["json"])

    async def get_view(state: LiveState) -> EncodedBody:
        notices = list_notices(get_health(service))
        key = "view", notices, service.pointer_version
        return await cache.get_or_encode(
            state, key, lambda: encode_live_view(service, state, notices)
        )

    @app.get("/", response_class=HTMLResponse)
    async def get_page(request: Request) -> Response:
        """The page, which follows new forecasts."""
        view = await get_view(state := get_state())
        body = await cache.get_or_encode(
            state, ("page", view.etag), lambda: render_live_page(view.content, service.display)
        )
        return body.create_response(request, "text/html")

    @app.get("/report", response_class=HTMLResponse)
    async def get_report(request: Request) -> Response:
        """The self-contained report of the config's name. Writing it takes several seconds."""
        return (await reports.get_or_render()).create_response(request, "text/html")

    @app.get("/view.json", include_in_schema=False)
    async def get_page_data(request: Request) -> Response:
        return (await get_view(get_state())).create_response(request, MEDIA_TYPES["json"])

    @app.get("/status")
    def get_status() -> dict[str, Any]:
        """The keys of `stforecast status --json` and of `/health`, for the live forecast."""
        return get_live_status(service)

    @app.get("/health", responses={code: {"model": schemas.Health} for code in (200, 503)})
    async def check_health() -> Response:
        """200 whenever there is a forecast, however stale, and 503 before. It needs no token."""
        health = get_health(service)
        return JSONResponse(health, 503 if health["status"] == "starting" else 200)

    @app.get("/metrics", response_class=Response)
    def get_metrics() -> Response:
        """Metrics in Prometheus' text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    for error_type in (UserError, StarletteHTTPException):
        app.add_exception_handler(error_type, _convert_error)
    app.add_middleware(AccessMiddleware, settings, token)
    app.add_middleware(MetricsMiddleware, registry)
    return app


async def _read_body(request: Request, max_bytes: int) -> bytes:
    """Refuse by Content-Length at once, and a chunked body as soon as it exceeds `max_bytes`."""
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise bodies.create_size_error(max_bytes)
    chunks, byte_count = [], 0
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            async for chunk in request.stream():
                if (byte_count := byte_count + len(chunk)) > max_bytes:
                    raise bodies.create_size_error(max_bytes)
                chunks.append(chunk)
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The body did not arrive within {BODY_TIMEOUT} s.") from None
    return b"".join(chunks)


async def _convert_error(_: Request, error: Exception) -> Response:
    if isinstance(error, StarletteHTTPException):
        return create_error_response(error.status_code, error.detail, error.headers)
    status = 503 if isinstance(error, StorageError) else ERROR_STATUSES.get(type(error), 400)
    return create_error_response(status, str(error))
