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
from tersely.types import Control, ExtractMode

_DESCRIBED = PlainSerializer(Part.describe)


def _slot(base: type[Part]) -> BeforeValidator:
    return BeforeValidator(partial(build_part, base))


Share = Annotated[float, Field(gt=0, lt=0.5)]


class EvalSettings(Sampling):
    """`limit` takes the first problems only. `max_tokens` shrinks to what the model's context can hold.

    A `control` shortens a model without training: `brief` adds `brief_instruction` to the question, `cut`
    ends a response at `control_limit`, and `forced` makes it answer there. `parallel` problems are timed.
    Results are grouped by the first of `difficulty_columns` that the data has.
    """

    temperature: Annotated[float, Field(ge=0)] = 0.6
    samples: PositiveInt = 4
    max_tokens: PositiveInt = 32768
    limit: PositiveInt | None = None
    control: Control | None = None
    control_limit: PositiveInt | None = None
    brief_instruction: str = "Be brief: answer in one short sentence."
    parallel: NonNegativeInt = 0
    difficulty_columns: tuple[str, ...] = ("difficulty", "level")

    @model_validator(mode="after")
    def _check_control(self) -> Self:
        if (self.control in ("cut", "forced")) != (self.control_limit is not None):
            raise ValueError(
                "the controls `cut` and `forced`, and no other, need --control-limit. Give both."
            )
        if (self.control_limit or 0) > self.max_tokens:
            raise ValueError("the control's limit is above the evaluation's. Lower --control-limit.")
        return self


class Goal(Options):
    """At least `cut` percent fewer tokens, with at most `max_loss` points of accuracy lost."""

    cut: float = 70.0
    max_loss: float = 1.0

    @model_validator(mode="after")
    def _check_units(self) -> Self:
        if not (self.cut == 0 or 1 <= self.cut < 100):
            raise ValueError(f"--cut is a percentage below 100, and {self.cut:g} is none. Write 70 for 70%.")
        if abs(self.max_loss) > 100:
            raise ValueError(f"--max-loss is in points, up to 100, and it is {self.max_loss:g}. Lower it.")
        return self


class Split(Options):
    """The shares of the data that are held out, and the most problems that each part may have.

    `validation_data` takes the place of that share, as `eval_data` does of the test's.
    """

    test: Share = 0.25
    validation: Share = 0.125
    test_limit: PositiveInt = 5000
    validation_limit: PositiveInt = 500
    validation_data: str | None = None
    validation_samples: PositiveInt = 2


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
    """What every kind of training shares. `base_recipe` is the shipped recipe that `recipe` is or extends."""

    recipe: str
    base_recipe: str | None = None
    select: Selection = Selection()
    eval_data: str | None = None
    eval_every: PositiveInt | None = None
    lr: PositiveFloat = 1e-6
    warmup_steps: NonNegativeInt = 0
    save_every: PositiveInt = 10
    keep_checkpoints: PositiveInt = 2
    report: bool = True
    track: tuple[Literal["tensorboard", "wandb"], ...] = ()
    learner: LearnerSettings = LearnerSettings()

    @field_validator("track", mode="before")
    @classmethod
    def _list_trackers(cls, value: Any) -> Any:
        return [name.strip() for name in value.strip("[]").split(",")] if isinstance(value, str) else value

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


class ShortenConfig(TrainConfig):
    """Reinforcement learning towards a goal. `max_tokens` is the loosest limit that the run may choose."""

    eval_every: PositiveInt = 20
    goal: Goal = Goal()
    split: Split = Split()

    @model_validator(mode="after")
    def _refuse_control(self) -> Self:
        if self.eval.control:
            raise ValueError("`shorten` measures every control itself. Remove eval.control.")
        return self


@dataclass(frozen=True)
class Pipeline:
    """Stages by name, in order. Each after the first starts from the model of the one before."""

    recipe: str
    stages: dict[str, SftConfig | TrainConfig]
