"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tersely.config.catalogue import DEFAULT_RECIPE, SHORTEN_RECIPE
from tersely.types import ExtractMode

MODEL = Option("--model", help="A Hugging Face model's name or folder.")
DATA = Option("--data", help="A file, a folder, a Hugging Face dataset, or a name such as gsm8k.")
_RECIPE = "A name from `tersely recipes`, or a TOML file."

Model = Annotated[str, MODEL]
Data = Annotated[str, DATA]
Out = Annotated[Path, Option("--out", help="The folder to write to.")]
Recipe = Annotated[str, Option("--recipe", help=_RECIPE)]
TrainRecipe = Annotated[str | None, Option("--recipe", help=_RECIPE, show_default=DEFAULT_RECIPE)]
ShortenRecipe = Annotated[str | None, Option("--recipe", help=_RECIPE, show_default=SHORTEN_RECIPE)]
Profile = Annotated[
    str | None, Option("--profile", help="cpu, gpu, node, cluster or paper. By default, what fits.")
]
EvalData = Annotated[str | None, Option("--eval-data", help="Problems to evaluate on, before and after.")]
Seed = Annotated[int | None, Option("--seed", help="0 by default.")]
Steps = Annotated[int | None, Option("--steps", help="Training steps.")]
StopAfterTokens = Annotated[
    int | None, Option("--stop-after-tokens", help="End training once this many tokens were sampled.")
]
Prompts = Annotated[int | None, Option("--prompts", help="Problems a step.")]
GroupSize = Annotated[int | None, Option("--group-size", help="Responses a problem.")]
Rewards = Annotated[
    list[str] | None,
    Option("--reward", metavar="FILE.py:FUNCTION", help="Add a reward with TRL's signature."),
]
Cut = Annotated[
    float | None, Option("--cut", metavar="PERCENT", help="The least cut in tokens, 70 by default.")
]
MaxLoss = Annotated[
    float | None, Option("--max-loss", metavar="POINTS", help="The most accuracy to lose, 1 by default.")
]
MaxTokens = Annotated[int | None, Option("--max-tokens", help="The token limit of a response.")]
Samples = Annotated[int | None, Option("--samples", help="Responses a problem, 4 by default.")]
Limit = Annotated[int | None, Option("--limit", help="Take only the first problems.")]
LearningRate = Annotated[float | None, Option("--lr", help="The learning rate.")]
Extract = Annotated[
    ExtractMode | None,
    Option("--extract", help="committed by default; last-number suits models that follow no format."),
]
SaveEvery = Annotated[int | None, Option("--save-every", help="Steps between checkpoints.")]
Resume = Annotated[
    bool, Option("--resume", help="Continue the run from its last checkpoint, with its stored settings.")
]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any other setting. May be repeated.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]
