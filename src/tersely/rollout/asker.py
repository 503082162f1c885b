"""Chat models for jobs that have no policy. Torch loads only if one is asked."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from tersely.chat import ChatModelSettings, Question, Reply
from tersely.hardware.settings import HardwareSettings
from tersely.inference.settings import SamplerSettings
from tersely.progress import progress_bar

if TYPE_CHECKING:
    from tersely.rollout.chat_models import ChatModels


class Asker:
    """Asks chat models for a command that has no policy, and opens each one when it is first needed."""

    def __call__(self, model: ChatModelSettings, questions: Sequence[Question]) -> list[Reply]:
        if not questions:
            return []
        with progress_bar(f"Asking {model.model}", len(questions)) as advance:
            return self._models[model].ask(questions, advance)

    @cached_property
    def _models(self) -> "ChatModels":
        from tersely.hardware.device import Hardware
        from tersely.rollout.chat_models import ChatModels

        return ChatModels(Hardware.detect(HardwareSettings()), SamplerSettings())
