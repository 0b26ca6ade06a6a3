"""An HTTP client for one model's endpoints, with a rate limit and retries."""

import math
import os
import re
import time
import weakref
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any

import httpx
import tenacity

from advhub import InputError
from advhub.errors import make_printable

_MODEL_PATH = re.compile(r"(.*/v2/models/[^/]+(?:/versions/[^/]+)?)(?:/infer)?/?")
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_TRANSIENT_STATUSES = {408, 429, 502, 503, 504}
# A server that is restarting answers with these until its model is loaded, and so does one that is broken.
_AMBIGUOUS_STATUSES = {400, 404, 500}
_POSSIBLY_PROCESSED_STATUSES = {500, 502, 504}
_BACKOFF = tenacity.wait_exponential(multiplier=0.25, max=15)
_MAX_DETAIL_LENGTH = 300


class _TransientError(Exception):
    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def _parse_retry_after(value: str) -> float:
    """Return the seconds in a Retry-After header, which holds a number or a date; 0 if it is invalid."""
    with suppress(ValueError):
        return float(value) if math.isfinite(float(value)) else 0
    with suppress(ValueError):
        date = parsedate_to_datetime(value)
        return (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return 0


def _compute_delay(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return max(_BACKOFF(state), getattr(error, "retry_after", 0))


def _parse_model_url(text: str) -> httpx.URL:
    expected = "https://HOST/v2/models/NAME, optionally followed by /versions/VERSION"
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        raise InputError(f"The model's URL {text!r} is invalid. Write it as {expected}.") from None
    if url.userinfo or url.query:
        raise InputError(
            "The model's URL must have no credentials and no query. Put the token in an environment "
            "variable, and name that with token_env=."
        )
    match = _MODEL_PATH.fullmatch(url.raw_path.decode())
    if url.scheme not in ("http", "https") or not url.host or not match:
        raise InputError(f"Write the model's URL as {expected}, not as {text!r}.")
    return url.copy_with(raw_path=match[1].encode(), fragment=None)


def _read_token(variable: str) -> str:
    token = os.environ.get(variable, "").strip()
    if not token:
        # Any other text may be the token itself, passed by mistake.
        name = f" {variable}" if re.fullmatch(r"[A-Z]+(_[A-Z0-9]+)*", variable) else ""
        raise InputError(f"token_env names an environment variable{name} that is not set, or empty.")
    if not re.fullmatch(r"[!-~]+", token):
        raise InputError(f"The token in {variable} has spaces or characters that HTTP does not allow.")
    return token


class ModelClient:
    """Sends requests over persistent connections. Redirects are not followed.

    Args:
        url: The model's URL, up to its name or version.
        token_env: The environment variable that holds a bearer token, or `None`.
        rate_limit: The maximum number of requests per second, or `None`.
        timeout: Seconds to wait for one response.
        retry_timeout: Seconds after which a failing request is not repeated.

    Attributes:
        url: The normalized URL.
        lost_response_count: The number of failed requests that the server may have processed.

    Raises:
        InputError: `url` is invalid or has credentials, or `token_env` holds no valid token.
    """

    def __init__(
        self, url: str, token_env: str | None, rate_limit: float | None, timeout: float, retry_timeout: float
    ) -> None:
        parsed_url = _parse_model_url(url)
        self.url = str(parsed_url)
        self.lost_response_count = 0
        self._token = _read_token(token_env) if token_env else None
        self._interval = 1 / rate_limit if rate_limit else 0
        self._next_request_time = 0.0
        self._retry_timeout = retry_timeout
        self._is_model_known = False
        self._session = httpx.Client(
            headers={"Authorization": f"Bearer {self._token}"} if self._token else None,
            timeout=timeout,
            trust_env=parsed_url.host not in _LOOPBACK_HOSTS,  # a proxy cannot reach this machine's loopback
        )
        weakref.finalize(self, self._session.close)

    def quote_text(self, text: object) -> str:
        """Return `text`, which came from the server, on one short line and without the token."""
        text = str(text).replace(self._token, "***") if self._token else text
        return make_printable(text)[:_MAX_DETAIL_LENGTH]

    def _send_request(self, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        time.sleep(max(0, self._next_request_time - time.monotonic()))
        self._next_request_time = time.monotonic() + self._interval
        try:
            return self._session.request("GET" if body is None else "POST", self.url + path, json=body)
        except httpx.RequestError as error:
            is_unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            message = self.quote_text(f"{type(error).__name__}: {error}")
            if is_unsent and not self._is_model_known:  # more likely a wrong URL than a restart
                raise InputError(f"Cannot connect to {self.url}: {message}") from None
            self.lost_response_count += body is not None and not is_unsent
            raise _TransientError(message) from None

    def _attempt_request(self, path: str, body: dict[str, Any] | None, failures: list[int]) -> httpx.Response:
        response = self._send_request(path, body)
        status = response.status_code
        if status == HTTPStatus.OK:
            return response
        self.lost_response_count += body is not None and status in _POSSIBLY_PROCESSED_STATUSES
        detail = response.text
        with suppress(ValueError, KeyError, TypeError):
            detail = response.json()["error"]
        message = f"HTTP {status}: {self.quote_text(detail)}"
        if status in _TRANSIENT_STATUSES:
            retry_after = _parse_retry_after(response.headers.get("Retry-After", ""))
            raise _TransientError(
                message + (f" (Retry-After: {retry_after:.0f} s)" if retry_after > 0 else ""), retry_after
            )
        if status in _AMBIGUOUS_STATUSES and self._is_model_known:
            if self._send_request("/ready").status_code != HTTPStatus.OK:
                raise _TransientError(message)
            if not failures:  # the model may have become ready between the two requests
                failures.append(status)
                raise _TransientError(message)
        advice = " Check the token that token_env= names." if status in (401, 403) else ""
        raise InputError(f"{self.url}{path} answered {message}{advice}")

    def request_json(self, path: str = "", body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Send a request, and repeat it with exponential backoff while the server is unavailable.

        Args:
            path: What follows the model's URL, such as `/infer`.
            body: The JSON object to post. Default: a GET request.

        Returns:
            The response's JSON object.

        Raises:
            InputError: The server refuses the request, stays unavailable, or returns no JSON object.
        """
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TransientError),
            wait=_compute_delay,
            stop=tenacity.stop_before_delay(self._retry_timeout),
            reraise=True,
        )
        try:
            response = retrying(self._attempt_request, path, body, [])
        except _TransientError as error:
            raise InputError(
                f"{self.url}{path} is unavailable for longer than retry_timeout={self._retry_timeout:g} "
                f"seconds: {error}. A run with an output directory resumes when you start it again."
            ) from None
        with suppress(ValueError):
            content = response.json()
            if isinstance(content, dict):
                self._is_model_known = True
                return content
        raise InputError(f"{self.url}{path} returned no JSON object, but: {self.quote_text(response.text)}")
