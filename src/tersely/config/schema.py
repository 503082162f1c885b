"""Every setting of a run, with its default."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from tersely.chat import Endpoint
from tersely.engines.settings import HardwareSettings, LearnerSettings, SamplerSettings, Sampling
from tersely.methods.advantages import Advantage, Centred
from tersely.methods.filters import Filter, KeepAll
from tersely.methods.limits import FixedLimit, Limit
from tersely.methods.losses import Clipped, Loss
from tersely.methods.part import Part, build_part
from tersely.methods.refiners import NoRefiner, Refiner
from tersely.methods.rewards import Correct, Reward
from tersely.options import Options
from tersely.problems.columns import Columns
from tersely.problems.selection import Selection
from tersely.types import ExtractMode

_DESCRIBED = PlainSerializer(Part.describe)


def _slot(base: type[Part]) -> BeforeValidator:
    return BeforeValidator(partial(build_part, base))


class EvalSettings(Sampling):
    """`limit` takes the first problems only. `max_tokens` shrinks to what the model's context can hold."""

    temperature: Annotated[float, Field(ge=0)] = 0.6
    samples: PositiveInt = 4
    max_tokens: PositiveInt = 32768
    limit: PositiveInt | None = None


class EvalConfig(Options):
    """What an evaluation needs; a training run needs it too."""

    model: str
    data: str
    profile: str
    seed: int = 0
    extract: ExtractMode = "committed"
    columns: Columns = Columns()
    eval: EvalSettings = EvalSettings()
    endpoint: Endpoint = Endpoint()
    hardware: HardwareSettings = HardwareSettings()
    sampler: SamplerSettings = SamplerSettings()


class RunConfig(EvalConfig):
    """What every kind of training shares."""

    recipe: str
    select: Selection = Selection()
    eval_data: str | None = None
    eval_every: PositiveInt | None = None
    lr: PositiveFloat = 1e-6
    warmup_steps: NonNegativeInt = 0
    save_every: PositiveInt = 10
    keep_checkpoints: PositiveInt = 2
    learner: LearnerSettings = LearnerSettings()

    @field_validator("endpoint")
    @classmethod
    def _refuse_served_model(cls, endpoint: Endpoint) -> Endpoint:
        if endpoint.url:
            raise ValueError("a model on a chat server can be evaluated but not trained. Remove its url.")
        return endpoint

    @model_validator(mode="after")
    def _check_sync(self) -> Self:
        if self.sampler.sync == "lora" and not self.learner.lora_rank:
            raise ValueError("sampler.sync=lora needs adapters. Set learner.lora_rank, or use `folder`.")
        return self


class SftConfig(RunConfig):
    """Supervised fine-tuning, for `epochs` or `steps`, whichever ends first.

    A prompt and solution of more than `max_length` tokens together is left out, never cut.
    """

    method: Literal["sft"] = "sft"
    epochs: PositiveFloat = 1.0
    steps: PositiveInt | None = None
    batch_size: PositiveInt = 32
    max_length: PositiveInt = 32768

    @model_validator(mode="after")
    def _check_selection(self) -> Self:
        if self.select.measures:
            raise ValueError(
                "supervised fine-tuning samples nothing, so it has no solve rate. Select by rating."
            )
        return self


class TrainConfig(RunConfig):
    """Reinforcement learning.

    A problem that comes out all right, or all wrong, `rest_after` times in a row sits out `rest_epochs`.
    With `overlap`, the next batch is sampled while the learner updates, so it is one step stale.
    """

    method: Literal["rl"] = "rl"
    steps: PositiveInt = 100
    stop_after_tokens: PositiveInt | None = None
    prompts: PositiveInt = 128
    group_size: PositiveInt = 8
    updates: PositiveInt = 1
    max_tokens: PositiveInt = 4096
    max_prompt_tokens: PositiveInt = 1024
    max_rounds: PositiveInt = 10
    rest_after: PositiveInt | None = None
    rest_epochs: PositiveInt = 2
    overlap: bool = False
    logged_groups: NonNegativeInt = 256
    sampling: Sampling = Sampling()

    limit: Annotated[Limit, _slot(Limit), _DESCRIBED] = FixedLimit()
    refiner: Annotated[Refiner, _slot(Refiner), _DESCRIBED] = NoRefiner()
    rewards: dict[str, Annotated[Reward, _slot(Reward), _DESCRIBED]] = Field({"correct": Correct()})
    filter: Annotated[Filter, _slot(Filter), _DESCRIBED] = KeepAll()
    advantage: Annotated[Advantage, _slot(Advantage), _DESCRIBED] = Centred()
    loss: Annotated[Loss, _slot(Loss), _DESCRIBED] = Clipped()

    @property
    def samples_elsewhere(self) -> bool:
        """Whether responses come from another engine, or from older weights, than the learner's."""
        return bool(self.sampler.servers) or self.overlap

    @property
    def parts(self) -> list[Part]:
        return [self.limit, self.refiner, *self.rewards.values(), self.filter, self.advantage, self.loss]

    @field_validator("rewards", mode="before")
    @classmethod
    def _name_rewards(cls, rewards: Any) -> Any:
        """A reward's kind defaults to its name; `false` switches one off and `true` on."""
        if not isinstance(rewards, Mapping):
            return rewards
        specs: dict[str, Any] = {
            name: {} if spec is True else spec for name, spec in rewards.items() if spec is not False
        }
        if not specs:
            raise ValueError("no reward is left. Keep one, or add your own with --reward.")
        return {name: {"kind": name, **s} if isinstance(s, Mapping) else s for name, s in specs.items()}

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.sampling.temperature == 0:
            raise ValueError(
                "at temperature 0 a group's responses are all alike. Raise sampling.temperature."
            )
        if self.sampling.truncates and self.loss.corrects_sampler:
            raise ValueError(
                "top_p, top_k and min_p bias the ratio that loss.correction_cap relies on. "
                "Use one or the other."
            )
        return self


@dataclass(frozen=True)
class Pipeline:
    """Stages by name, in order. Each after the first starts from the model of the one before."""

    recipe: str
    stages: dict[str, SftConfig | TrainConfig]
