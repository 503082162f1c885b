"""The part of `tersely check` that needs the model."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tersely.config.schema import EvalSettings, TrainConfig
from tersely.engines.chat_format import ChatFormat
from tersely.engines.prompt_room import split_by_room
from tersely.errors import first_few
from tersely.evaluation.evaluator import Evaluator
from tersely.evaluation.readiness import Readiness, measure_readiness
from tersely.seeds import derive_seed
from tersely.types import Problem
from tersely.workflows.engines import load_policy
from tersely.workflows.job import prompt_room

_BEYOND_THE_LIMIT = 4


@dataclass(frozen=True)
class ModelCheck:
    """`prompt` is the first problem as the model sees it. `overlong` ones exceed `prompt_room`."""

    chat_template: bool
    prompt: str
    opens_thinking: bool
    stop_tokens: list[str]
    context_length: int | None
    prompt_room: int
    overlong: list[str]
    responses: Readiness

    def warnings(self) -> Iterator[str]:
        if self.overlong:
            listed = first_few(self.overlong)
            yield f"Prompts over {self.prompt_room} tokens are left out ({len(self.overlong):,}): {listed}."
        yield from self.responses.warnings()


def check_model(config: TrainConfig, problems: Sequence[Problem], samples: int, count: int) -> ModelCheck:
    """It samples as training does, but past the limit, to see what the limit would cut."""
    chat = ChatFormat.load(config.model)
    room, fix = prompt_room(config, chat)
    usable, overlong = split_by_room(problems, chat, room, fix)
    chosen = random.Random(derive_seed(config.seed, "check")).sample(usable, min(count, len(usable)))
    reach = max(config.max_tokens, min(_BEYOND_THE_LIMIT * config.max_tokens, config.eval.max_tokens))
    drawing = EvalSettings(**config.sampling.model_dump(), samples=samples, max_tokens=reach)
    groups = Evaluator(chosen, config.model_copy(update={"eval": drawing}), chat).sample(
        load_policy(config, chat)
    )
    first = chat.prompt(problems[0].messages)
    return ModelCheck(
        chat_template=bool(chat.tokenizer.chat_template),
        prompt=str(chat.tokenizer.decode(list(first.token_ids))),
        opens_thinking=first.opens_thinking,
        stop_tokens=[str(chat.tokenizer.decode([token])) for token in chat.stop_ids],
        context_length=chat.context_length,
        prompt_room=room,
        overlong=overlong,
        responses=measure_readiness(groups, config.max_tokens),
    )
