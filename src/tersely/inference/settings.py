"""The settings of sampling. They import no torch, so a config is checked before anything heavy loads."""

import shlex
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from tersely.chat.models import checked_url
from tersely.core.options import Options


class Sampling(Options):
    """These settings say how a token is drawn. A model's own generation config is never used.

    Attributes:
        temperature: The sampling temperature.
        top_p: Draw only from the likeliest tokens that together have this probability.
        top_k: Draw only from this number of likeliest tokens. 0 is off.
        min_p: Draw only from tokens with at least this share of the likeliest one's probability.
    """

    temperature: NonNegativeFloat = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: NonNegativeInt = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0 or self.min_p > 0


class SamplerSettings(Options):
    """These settings size the built-in sampler, or put vLLM in its place.

    Attributes:
        engine: With `vllm`, the job starts vLLM on its own device and stops it again. It sleeps during
            updates. That is the fast way to sample a family outside the built-in fast path.
        vllm_python: A Python that has vLLM, if this one does not.
        vllm_args: Further flags for that vLLM, such as "--enforce-eager".
        rows: The most sequences that are decoded at once, here or on each server, like vLLM's max_num_seqs.
        cache_gb: The most memory for the KV cache. The memory plan chooses it unless you set it.
        compiled_attention: On a CPU, build a small attention kernel, where there is a C compiler.
        servers: The addresses of vLLM servers that you have started, parted by commas.
        sync: How new weights reach the servers. `auto` is `lora` for a LoRA run, and otherwise `folder`.
        sync_folder: Where `folder` and `lora` write, if not in the run folder. The servers must see it under
            the same path.
        wait: The seconds to wait for a server that is starting or down.
        timeout: The seconds to wait for a server's answer.
        probe_tolerance: How far a server's log-probs may lie from the learner's after a sync, for each token.
    """

    engine: Literal["builtin", "vllm"] = "builtin"
    vllm_python: str | None = None
    vllm_args: tuple[str, ...] = ()
    rows: PositiveInt = 128
    cache_gb: PositiveFloat | None = None
    compiled_attention: bool = True
    servers: tuple[str, ...] = ()
    sync: Literal["auto", "lora", "folder", "nccl"] = "auto"
    sync_folder: str | None = None
    wait: PositiveFloat = 600.0
    timeout: PositiveFloat = 7200.0
    probe_tolerance: PositiveFloat = 0.15

    @property
    def uses_vllm(self) -> bool:
        """Whether vLLM does the sampling, on the user's servers or on one that the job starts."""
        return bool(self.servers) or self.engine == "vllm"

    @property
    def starts_vllm(self) -> bool:
        """Whether the job starts a vLLM server of its own."""
        return self.engine == "vllm" and not self.servers

    @field_validator("vllm_args", mode="before")
    @classmethod
    def _split_flags(cls, value: Any) -> Any:
        return shlex.split(value) if isinstance(value, str) else value

    @field_validator("servers", mode="before")
    @classmethod
    def _list_servers(cls, value: Any) -> Any:
        urls = value.strip("[]").split(",") if isinstance(value, str) else value
        if not isinstance(urls, list | tuple):
            return value
        return list(dict.fromkeys(checked_url(str(url).strip()).removesuffix("/v1") for url in urls))
