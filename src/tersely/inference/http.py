"""JSON over HTTP, with time-outs and bounded retries."""

import json
import os
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import monotonic, sleep, time
from typing import Any

import httpx

from tersely.chat import Endpoint
from tersely.errors import InputError

_PASSING = {408, 409, 425, 429}
_FIRST_WAIT, _LONGEST_BACKOFF, _LONGEST_WAIT = 0.5, 30.0, 300.0


class RequestError(Exception):
    """One request failed for good. `status` is None if no answer came, and `answer` is the whole of one."""

    def __init__(self, cause: str, status: int | None = None, answer: str = "") -> None:
        super().__init__(cause)
        self.status = status
        self.answer = answer


class JsonClient:
    """Sends JSON with retries, from any thread. It follows no redirect, so the key goes to one host alone."""

    def __init__(self, settings: Endpoint) -> None:
        self._settings = settings
        self._key = os.environ.get(settings.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(
                f"The variable {settings.key_variable} holds characters that no key has. Set it again."
            )
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(settings.timeout, connect=min(settings.timeout, 10)),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def post(
        self, url: str, body: Mapping[str, Any] | None = None, *, parse: Callable[[bytes], Any] = json.loads
    ) -> Any:
        """Send a request. An answer on which `parse` raises `ValueError` is asked for again."""
        return self._send("POST", url, body, parse)

    def get(self, url: str) -> Any:
        return self._send("GET", url, None, json.loads)

    def _send(
        self, method: str, url: str, body: Mapping[str, Any] | None, parse: Callable[[bytes], Any]
    ) -> Any:
        for retry in range(self._settings.retries + 1):
            wait = min(_FIRST_WAIT * 2**retry, _LONGEST_BACKOFF) * random.uniform(0.5, 1)
            try:
                response, content = self._request(method, url, body)
                if response.is_success:
                    return parse(content)
            except (httpx.HTTPError, ValueError) as error:
                failure = RequestError(self._quote(f"{type(error).__name__}: {error}"))
            else:
                status, text = response.status_code, content.decode(errors="replace")
                failure = RequestError(self._quote(f"HTTP {status}: {text}"), status, self.redact(text))
                wait = max(wait, _retry_after(response))
                if (status < 500 and status not in _PASSING) or wait > _LONGEST_WAIT:
                    break
            if retry < self._settings.retries:
                sleep(wait)
        raise failure

    def _request(self, method: str, url: str, body: Mapping[str, Any] | None) -> tuple[httpx.Response, bytes]:
        """Read a whole answer within the time limit. httpx's own limit starts again with every byte."""
        deadline, content = monotonic() + self._settings.timeout, bytearray()
        with self._client.stream(method, url, json=body) as response:
            for piece in response.iter_bytes():
                if monotonic() > deadline:
                    raise httpx.ReadTimeout("the answer was still coming at the time limit")
                content += piece
        return response, bytes(content)

    def redact(self, text: str) -> str:
        """Hide the key, which servers quote in their errors. A short one is a placeholder, such as EMPTY."""
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    def _quote(self, text: str) -> str:
        return " ".join(self.redact(text).split())[:200].rstrip(".:")


def _retry_after(response: httpx.Response) -> float:
    """Read the seconds to wait from the Retry-After header, which holds seconds or a date."""
    value = response.headers.get("Retry-After", "0")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time()
    return 0.0
