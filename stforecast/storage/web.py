"""Downloads and POST requests over HTTP and HTTPS."""

import re
import time
from typing import Any, BinaryIO
from urllib.parse import quote

import fsspec
from fsspec.asyn import get_loop, sync

from stforecast.errors import StorageError
from stforecast.storage.retry import (
    CONNECT_TIMEOUT,
    TRANSIENT_STATUSES,
    Failure,
    call_with_retries,
    classify_transport_error,
)

# Seconds without a byte. A server may need minutes to build an export before it sends any.
STALL_TIMEOUT = 300.0


def download_file(url: str, file: BinaryIO) -> None:
    """Write the body of `url` to `file`, through the proxy that the environment names, if any."""
    import aiohttp

    session_options = {
        "timeout": aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=STALL_TIMEOUT),
        "trust_env": True,
        "requote_redirect_url": False,
    }
    # A URL's signature covers its percent-encoding, so only invalid characters are encoded.
    escaped_url = re.sub(r"[^!-~]|%(?![0-9A-Fa-f]{2})", lambda match: quote(match[0]), url)
    filesystem = fsspec.filesystem("https", encoded=True, client_kwargs=session_options)

    def send_request() -> None:
        file.seek(0)
        file.truncate()
        filesystem.get_file(escaped_url, file)

    def classify_error(error: Exception) -> Failure:
        if isinstance(error, aiohttp.ClientResponseError) and error.status in TRANSIENT_STATUSES:
            return Failure.TRANSIENT
        failure = classify_transport_error(error)
        return Failure.TRANSIENT if failure is Failure.NO_RESPONSE and file.tell() else failure

    call_with_retries(url, send_request, classify_error)


class _PostError(StorageError):
    """A failed attempt of `post_json`. Unlike aiohttp's exceptions, it contains no URL."""

    failure = Failure.PERMANENT


def post_json(url: str, payload: dict[str, Any], timeout: float) -> None:
    """POST `payload` without following redirects. No log record or exception contains `url`.

    Args:
        url: The endpoint, which is treated as a secret.
        payload: The JSON body.
        timeout: The limit in seconds for all attempts together.

    Raises:
        StorageError: No attempt had a response with a 2xx status.
    """
    import aiohttp

    deadline = time.monotonic() + timeout

    async def request_status() -> int:
        remaining = max(deadline - time.monotonic(), 0.01)  # aiohttp treats 0 as no timeout
        limits = aiohttp.ClientTimeout(total=remaining, sock_connect=CONNECT_TIMEOUT)
        async with (
            aiohttp.ClientSession(timeout=limits, trust_env=True) as session,
            session.post(url, json=payload, allow_redirects=False) as response,
        ):
            return response.status

    def send_request() -> None:
        try:
            status = sync(get_loop(), request_status)  # the caller may have a running event loop
        except Exception as cause:
            error = _PostError(f"The POST request had no valid response ({type(cause).__name__}).")
            error.failure = classify_transport_error(cause)
            raise error from None
        if not 200 <= status < 300:
            error = _PostError(f"The POST request had a response with HTTP status {status}.")
            error.failure = Failure.TRANSIENT if status in TRANSIENT_STATUSES else Failure.PERMANENT
            raise error

    def classify_error(error: Exception) -> Failure:
        return error.failure if isinstance(error, _PostError) else Failure.PERMANENT

    call_with_retries("the POST request", send_request, classify_error, deadline)
