"""Chat models that are asked apart from any policy. Torch loads only if one is asked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from tersely.chat.models import ChatModelSettings, Question, Reply
from tersely.core.progress import progress_bar
from tersely.hardware.settings import HardwareSettings
from tersely.inference.settings import SamplerSettings

if TYPE_CHECKING:
    from tersely.rollout.chat_models import ChatModels


@dataclass
class ChatClient:
    """Asks judges, teachers and labellers, and opens each one when it is first needed."""

    hardware: HardwareSettings = field(default_factory=HardwareSettings)
    sampler: SamplerSettings = field(default_factory=SamplerSettings)

    def __call__(self, model: ChatModelSettings, questions: Sequence[Question]) -> list[Reply]:
        if len(questions) < 2:
            return self._models.ask(model, questions) if questions else []
        with progress_bar(f"Asking {model.model}", len(questions)) as advance:
            return self._models.ask(model, questions, advance)

    @cached_property
    def _models(self) -> "ChatModels":
        from tersely.hardware.device import Hardware
        from tersely.rollout.chat_models import ChatModels

        return ChatModels(Hardware.detect(self.hardware), self.sampler)
