"""The HTTP client of one vLLM server."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain, islice
from time import monotonic, sleep
from typing import Any

from tersely.chat.models import Endpoint
from tersely.core.errors import InputError, ServiceError
from tersely.core.seeds import derive_seed
from tersely.inference.http import JsonClient, RequestError
from tersely.inference.sampler import Completion, Request
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.chat_format import ChatFormat

_POLL_SECONDS = 1.0
_CACHE_RESETS = 10
_MOST_BIASES = 1024  # the most logit biases that vLLM takes in one request


class Server:
    """The client of the vLLM server at `url`.

    `base` describes the model that the server was started with. `model` is the name to sample under, which is
    the base model's or an adapter's.

    Raises:
        InputError: No vLLM server with the routes that we need answers at `url`.
    """

    def __init__(self, url: str, settings: SamplerSettings) -> None:
        self.url = url
        self._wait = settings.wait
        self._client = JsonClient(Endpoint(key_variable="VLLM_API_KEY", timeout=settings.timeout, retries=0))
        try:
            self.base = self.get("/v1/models")["data"][0]
            self.model: str = self.base["id"]
            self.version()
        except (RequestError, LookupError, TypeError) as error:
            raise InputError(
                f"There is no usable vLLM server at {url} ({error}). Start one with `tersely serve`, and "
                "wait until it is up."
            ) from error

    def get(self, route: str) -> Any:
        return self._client.get(self.url + route)

    def post(self, route: str, body: Mapping[str, Any] | None = None, *, parse: bool = True) -> Any:
        return self._client.post(
            self.url + route, body, parse=lambda answer: answer.json() if parse else None
        )

    def version(self) -> str:
        """Return the tag of the server's weights. A restart or another client changes it."""
        return str(self.get("/weight_info")["weight_version"])

    def set_version(self, tag: str) -> None:
        self.post("/update_weight_version", {"new_version": tag})

    def reload(self, folder: str) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        self.post("/collective_rpc", call, parse=False)

    def reset_cache(self) -> None:
        for _ in range(_CACHE_RESETS):  # it fails while a request still holds blocks
            if self.post("/reset_prefix_cache")["success"]:
                return
            sleep(_POLL_SECONDS)
        raise ServiceError(f"The server at {self.url} cannot clear its prefix cache. Stop its other clients.")

    def wait_until_up(self, cause: RequestError) -> None:
        """Wait for the server to answer again after the failure `cause`, or raise `ServiceError`."""
        deadline = monotonic() + self._wait
        while monotonic() < deadline:
            sleep(_POLL_SECONDS)
            with suppress(RequestError):
                self.version()
                return
        raise ServiceError(
            f"The server at {self.url} failed ({cause}) and was not back in {self._wait:g} s. Start it "
            "again, then go on with --resume."
        )

    def complete(self, request: Request, sampling: Sampling, chat: ChatFormat) -> list[Completion]:
        """Sample the completions of one request.

        A model's head may have padding rows, which the tokenizer cannot decode, so those tokens are banned.
        Some models have more of them than vLLM will ban. A response that draws one goes on from the token
        before it.
        """
        sequences, padding = Completion.start(request), range(chat.vocab_size, chat.output_rows)
        choices = self._draw(request, sampling, chat, padding)
        for place, (sequence, drawn) in enumerate(zip(sequences, choices, strict=True)):
            strays: list[int] = []
            while (stray := _extend(sequence, drawn, chat)) is not None:
                strays.insert(0, stray)
                seed = derive_seed(request.seed, place, len(strays))
                rest = Request((*request.prompt_ids, *sequence.token_ids), 1, sequence.room, seed)
                (drawn,) = self._draw(rest, sampling, chat, chain(strays, padding))
        if not all(sequence.done for sequence in sequences):  # aborted, as by a pause or a shutdown
            raise RequestError("a response ended before a stop token or the limit")
        return sequences

    def _draw(
        self, request: Request, sampling: Sampling, chat: ChatFormat, banned: Iterable[int]
    ) -> list[Any]:
        """Ask for a request's choices. Every option is sent, so that no server or model default applies."""
        body = {
            "model": self.model,
            "prompt": list(request.prompt_ids),
            "n": request.samples if sampling.temperature else 1,
            "max_tokens": request.max_tokens,
            "seed": request.seed % 2**62,  # the server adds each sample's index
            **sampling.model_dump(include=set(Sampling.model_fields)),
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stop_token_ids": list(chat.stop_ids),
            "logit_bias": dict.fromkeys(map(str, islice(banned, _MOST_BIASES)), -100) or None,
            "logprobs": 0,
            "return_token_ids": True,
        }
        choices = sorted(self.post("/v1/completions", body)["choices"], key=lambda choice: choice["index"])
        if len(choices) != body["n"]:
            raise RequestError("a response is missing")
        return choices if sampling.temperature else choices * request.samples


def _extend(sequence: Completion, choice: Mapping[str, Any], chat: ChatFormat) -> int | None:
    """Add a choice's tokens to a completion. Stop at the first padding token and return it, or else None."""
    for token, log_prob in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True):
        if token >= chat.vocab_size:
            return int(token)
        sequence.extend([token], [log_prob], chat.stop_ids)
    return None
