"""Calls the Hugging Face hub, and waits when it says that there were too many requests."""

import logging
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers

T = TypeVar("T")

_MAX_WAIT_S = 900  # in all: three of the hub's five-minute windows

log = logging.getLogger(__name__)


def waiting_out_rate_limit(call: Callable[[], T]) -> T:
    """Returns the result of `call`, which is tried again while the hub answers 429."""
    waited, backoff = 0, 1
    while True:
        try:
            return call()
        except Exception as error:
            refusal = http_error(error)
            if not refusal or refusal.response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
                raise
            wait = max(_stated_wait(refusal), backoff)
            if waited + wait > _MAX_WAIT_S:
                raise
        log.warning("the hub has had too many requests: trying again in %d s", wait)
        time.sleep(wait)
        waited, backoff = waited + wait, min(2 * backoff, 60)


def http_error(error: BaseException) -> HfHubHTTPError | None:
    """Returns the hub's answer behind an error. Its client tries the cache before it raises."""
    return next((e for e in (error, error.__cause__) if isinstance(e, HfHubHTTPError)), None)


def _stated_wait(refusal: HfHubHTTPError) -> int:
    headers = refusal.response.headers
    if limit := parse_ratelimit_headers(headers):
        return limit.reset_in_seconds + 1  # it is rounded down
    seconds = headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0
