"""JSON over HTTP, with time-outs and bounded retries."""

import os
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import monotonic, sleep, time
from typing import Any

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception

from tersely.chat.models import Endpoint
from tersely.core.errors import InputError

Parse = Callable[[httpx.Response], Any]

_TEMPORARY_STATUSES = {408, 409, 425, 429}
_FIRST_WAIT, _LONGEST_BACKOFF, _LONGEST_WAIT = 0.5, 30.0, 300.0
_RATE_LIMIT_SECONDS = 75.0  # the wait on a rate limit, for each allowed retry; most limits are per minute


class RequestError(Exception):
    """An HTTP request failed.

    Attributes:
        status: The HTTP status, or None if no answer came.
        answer: The whole text of the answer.
        retry_after: The seconds that the server asked us to wait.
    """

    def __init__(
        self, cause: str, status: int | None = None, answer: str = "", retry_after: float = 0
    ) -> None:
        super().__init__(cause)
        self.status = status
        self.answer = answer
        self.retry_after = retry_after

    @property
    def may_pass(self) -> bool:
        """Whether a retry may succeed. OpenAI reports a spent budget as a rate limit, though it lasts."""
        temporary = self.status is None or self.status >= 500 or self.status in _TEMPORARY_STATUSES
        return temporary and self.retry_after <= _LONGEST_WAIT and "insufficient_quota" not in self.answer


class JsonClient:
    """An HTTP client that sends JSON and retries temporary failures. Any thread may use it.

    It follows no redirects, so the API key goes only to the host that the user named.
    """

    def __init__(self, settings: Endpoint) -> None:
        self._settings = settings
        self._key = os.environ.get(settings.key_source or "", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(
                f"The variable {settings.key_source} holds characters that no key has. Set it again."
            )
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(settings.timeout, connect=min(settings.timeout, 10)),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def post(
        self, url: str, body: Mapping[str, Any] | None = None, *, parse: Parse = httpx.Response.json
    ) -> Any:
        """Post `body` as JSON, and return what `parse` makes of the answer.

        If `parse` raises `ValueError` or `RequestError`, the attempt counts as failed.

        Raises:
            RequestError: The failure is permanent, or the retries are used up.
        """
        return self._retrying()(self._send, "POST", url, body, parse)

    def get(self, url: str) -> Any:
        """Return the JSON at `url`. It retries and raises as `post` does."""
        return self._retrying()(self._send, "GET", url, None, httpx.Response.json)

    def _retrying(self) -> Retrying:
        """Make one request's retry policy. Rate limits are bounded by time, and other failures by count."""
        retries, failures = self._settings.retries, 0

        def gives_up(state: RetryCallState) -> bool:
            nonlocal failures
            if _failure(state).status == 429:
                return state.idle_for >= retries * _RATE_LIMIT_SECONDS
            failures += 1
            return failures > retries

        def pause(state: RetryCallState) -> float:
            backoff = min(_FIRST_WAIT * 2.0 ** min(state.attempt_number - 1, 10), _LONGEST_BACKOFF)
            return max(backoff * random.uniform(0.5, 1), _failure(state).retry_after)

        passing = retry_if_exception(lambda error: isinstance(error, RequestError) and error.may_pass)
        return Retrying(sleep=sleep, retry=passing, stop=gives_up, wait=pause, reraise=True)

    def _send(self, method: str, url: str, body: Mapping[str, Any] | None, parse: Parse) -> Any:
        try:
            response = self._request(method, url, body)
            if not response.is_success:
                status, text = response.status_code, response.text
                raise RequestError(f"HTTP {status}: {text}", status, text, _retry_after(response))
            return parse(response)
        except (httpx.HTTPError, ValueError) as error:
            raise RequestError(self._quote(f"{type(error).__name__}: {error}")) from None
        except RequestError as error:
            cause, answer = self._quote(str(error)), self.redact(error.answer)
            raise RequestError(cause, error.status, answer, error.retry_after) from None

    def _request(self, method: str, url: str, body: Mapping[str, Any] | None) -> httpx.Response:
        """Read a whole answer within the time limit. httpx's own limit starts again with every byte."""
        deadline, content = monotonic() + self._settings.timeout, bytearray()
        with self._client.stream(method, url, json=body) as response:
            for piece in response.iter_raw():
                if monotonic() > deadline:
                    raise httpx.ReadTimeout("the answer was still coming at the time limit")
                content += piece
        return httpx.Response(response.status_code, headers=response.headers, content=bytes(content))

    def redact(self, text: str) -> str:
        """Hide the API key, which servers quote in errors. A short key is only a placeholder like EMPTY."""
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    def _quote(self, text: str) -> str:
        return " ".join(self.redact(text).split())[:200].rstrip(".:")


def _failure(state: RetryCallState) -> RequestError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, RequestError)
    return error


def _retry_after(response: httpx.Response) -> float:
    """Read the seconds to wait from the Retry-After header, which holds seconds or a date."""
    value = response.headers.get("Retry-After", "0")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time()
    return 0.0
