"""The retry policy of every request to S3 and over HTTP."""

import logging
import math
import random
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import TypeVar
from urllib.parse import urlsplit

from stforecast.settings import strip_credentials

logger = logging.getLogger(__name__)

T = TypeVar("T")

CONNECT_TIMEOUT = 4  # seconds
MAX_ATTEMPTS = 16  # the delays between them add up to between 65 and 130 seconds
FIRST_DELAY, MAX_DELAY = 0.1, 15.0  # seconds
FIRST_RESPONSE_TIMEOUT = 3.0  # seconds of attempts at a host that has never responded
LOGGED_ATTEMPT = 8  # by then, a request has been delayed for several seconds
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)

_reachable_hosts: set[str] = set()  # and buckets
_jitter = random.SystemRandom()  # does not advance the seeded global generator


class Failure(Enum):
    PERMANENT = auto()  # such as 403 or 404
    TRANSIENT = auto()  # such as 503, or a truncated body
    NO_RESPONSE = auto()  # an outage, or a wrong address


def call_with_retries(
    url: str,
    request: Callable[[], T],
    classify_error: Callable[[Exception], Failure],
    retry_deadline: float = math.inf,
) -> T:
    """Call `request` until it succeeds, with exponential backoff, or raise its last exception.

    A host that has never responded to this process is more likely a wrong address than an outage,
    so it gets `FIRST_RESPONSE_TIMEOUT` instead of `MAX_ATTEMPTS`.

    Args:
        url: Identifies the host or bucket, and is logged without its credentials.
        request: Makes one attempt.
        classify_error: Decides whether an exception of `request` is retried.
        retry_deadline: The `time.monotonic` value after which no attempt starts.
    """
    deadline = time.monotonic() + FIRST_RESPONSE_TIMEOUT
    for attempt in range(1, MAX_ATTEMPTS + 1):
        try:
            result = request()
            break
        except Exception as error:
            failure = classify_error(error)
            if failure is not Failure.NO_RESPONSE:
                mark_reachable(url)
            timed_out = attempt > 1 and time.monotonic() > deadline
            is_wrong_address = timed_out and urlsplit(url).netloc not in _reachable_hosts
            if failure is Failure.PERMANENT or is_wrong_address or attempt == MAX_ATTEMPTS:
                raise
            delay = min(FIRST_DELAY * 2 ** (attempt - 1), MAX_DELAY) * _jitter.uniform(0.5, 1)
            if time.monotonic() + delay >= retry_deadline:
                raise
            if attempt == LOGGED_ATTEMPT:
                message = f"Retrying {url} after {attempt} failures ({error})"
                logger.warning(strip_credentials(message))
        time.sleep(delay)
    mark_reachable(url)
    return result


def mark_reachable(url: str) -> None:
    """Treat later connection failures at the host or bucket of `url` as an outage."""
    _reachable_hosts.add(urlsplit(url).netloc)


def classify_transport_error(error: BaseException) -> Failure:
    """Classify an exception of aiohttp, the transport of both S3 and HTTP requests."""
    import aiohttp

    if isinstance(error, aiohttp.ClientPayloadError):
        return Failure.TRANSIENT
    if isinstance(error, aiohttp.ClientConnectionError | ConnectionError | TimeoutError):
        return Failure.NO_RESPONSE
    return Failure.PERMANENT
