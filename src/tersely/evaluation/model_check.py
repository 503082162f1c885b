"""The part of `tersely check` that needs the model."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tersely.config.schema import EvalSettings, TrainConfig
from tersely.errors import first_few
from tersely.evaluation.agreement.vote import Vote
from tersely.evaluation.evaluator import Evaluator, load_policy
from tersely.evaluation.readiness import Readiness, measure_readiness
from tersely.models.chat_format import ChatFormat
from tersely.rollout.prompt_length import prompt_room, split_by_room
from tersely.seeds import derive_seed
from tersely.types import Problem

_BEYOND_THE_LIMIT = 4


@dataclass(frozen=True)
class ModelCheck:
    """What `check` found with a model. `prompt` is the first problem as the model sees it."""

    chat_template: bool
    prompt: str
    opens_thinking: bool
    stop_tokens: list[str]
    context_length: int | None
    prompt_room: int
    overlong: list[str]
    responses: Readiness

    def warnings(self, config: TrainConfig) -> Iterator[str]:
        if self.overlong:
            listed = first_few(self.overlong)
            yield f"Prompts over {self.prompt_room} tokens are left out ({len(self.overlong):,}): {listed}."
        yield from self.responses.warnings(maths=config.extracts_strictly)


def check_model(
    config: TrainConfig, problems: Sequence[Problem], samples: int, problem_count: int
) -> ModelCheck:
    """Sample as training does, but past the token limit, to see what the limit would cut."""
    chat = ChatFormat.load(config.model, config.prompt)
    chat.warn_of_unused_variables()
    room, fix = prompt_room(chat, config.max_tokens, config.max_prompt_tokens)
    usable, overlong = split_by_room(problems, chat, room, fix)
    chosen = random.Random(derive_seed(config.seed, "check")).sample(usable, min(problem_count, len(usable)))
    reach = max(config.max_tokens, min(_BEYOND_THE_LIMIT * config.max_tokens, config.eval.max_tokens))
    drawing = EvalSettings(**config.sampling.model_dump(), samples=samples, max_tokens=reach)
    policy = load_policy(config)
    voting = config.model_copy(update={"eval": config.eval.model_copy(update={"max_tokens": reach})})
    golds = Vote(voting, chat, lambda: policy)
    evaluator = Evaluator(chosen, config.model_copy(update={"eval": drawing}), chat, golds=golds)
    no_majority = evaluator.find_golds()
    groups = evaluator.sample(policy)
    first = chat.prompt(problems[0].messages, problems[0].tools)
    return ModelCheck(
        chat_template=bool(chat.tokenizer.chat_template),
        prompt=str(chat.tokenizer.decode(list(first.token_ids))),
        opens_thinking=first.opens_thinking,
        stop_tokens=[str(chat.tokenizer.decode([token])) for token in chat.stop_ids],
        context_length=chat.context_length,
        prompt_room=room,
        overlong=overlong,
        responses=measure_readiness(groups, config.max_tokens, no_majority),
    )
