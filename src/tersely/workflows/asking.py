"""Chat models for jobs that have no policy. Torch loads only if one is asked."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from tersely.chat import ChatModelSettings, Question, Reply
from tersely.engines.settings import HardwareSettings, SamplerSettings
from tersely.runs.progress import progress_bar

if TYPE_CHECKING:
    from tersely.engines.chat_models.chat_model import ChatModels


class Asker:
    def __call__(self, model: ChatModelSettings, questions: Sequence[Question]) -> list[Reply]:
        if not questions:
            return []
        with progress_bar(f"Asking {model.model}", len(questions)) as advance:
            return self._models[model].ask(questions, advance)

    @cached_property
    def _models(self) -> "ChatModels":
        from tersely.engines.chat_models.chat_model import ChatModels
        from tersely.engines.hardware import Hardware

        return ChatModels(Hardware.detect(HardwareSettings()), SamplerSettings())
