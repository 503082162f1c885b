"""Asking a chat model, whose replies are checked, asked for again, cached and watched for failure."""

import hashlib
import json
import logging
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tersely.chat.messages import PromptSettings
from tersely.chat.models import ChatModelSettings, Question, Reply
from tersely.core.errors import InputError, ServiceError
from tersely.core.seeds import derive_seed
from tersely.core.values import Message, Problem
from tersely.hardware.device import Hardware
from tersely.inference.paths import open_saved_model
from tersely.inference.server_backend import ServerBackend
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.chat_format import ChatFormat
from tersely.rollout.chat_backends import Backend, LocalBackend
from tersely.rollout.policy import TokenPolicy
from tersely.storage.files import cache_folder
from tersely.tasks.task import tasks_of

log = logging.getLogger(__name__)

_VERSION = 1


class ReplyCache:
    """Keeps each reply in a file that is named by all that decides it. A damaged file is a miss."""

    def __init__(self, settings: ChatModelSettings) -> None:
        own = settings.cache
        self._folder = Path(own).expanduser() if isinstance(own, str) else cache_folder("replies")
        local = Path(settings.model or "")
        # A folder can be trained over under the same name.
        stamps = (
            [] if settings.url else sorted(file.stat().st_mtime_ns for file in local.glob("*.safetensors"))
        )
        self._source = [_VERSION, settings.url, settings.model, stamps, settings.temperature]
        self._source += [] if settings.thinking else ["without thinking"]
        self._writable = True

    def get(self, question: Question, max_tokens: int) -> Reply | None:
        try:
            saved = json.loads(self._path(question, max_tokens).read_bytes())
            return Reply(str(saved["text"]), int(saved["tokens"]), bool(saved["finished"]))
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def put(self, question: Question, max_tokens: int, reply: Reply) -> None:
        path = self._path(question, max_tokens)
        draft = path.with_name(f".{uuid.uuid4()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(
                json.dumps({"text": reply.text, "tokens": reply.tokens, "finished": reply.finished})
            )
            draft.replace(path)
        except OSError as error:
            if self._writable:
                log.warning("Replies are not being cached in '%s': %s.", self._folder, error.strerror)
            self._writable = False

    def _path(self, question: Question, max_tokens: int) -> Path:
        key = json.dumps([*self._source, max_tokens, list(question.messages), question.seed])
        digest = hashlib.sha256(key.encode()).hexdigest()
        return self._folder / digest[:2] / f"{digest[2:]}.json"


class ChatModel:
    """Asks one backend, with a cache, retries for refused replies, and a stop after many failures."""

    def __init__(self, settings: ChatModelSettings, backend: Backend) -> None:
        self._settings = settings
        self._backend = backend
        self._cache = ReplyCache(settings) if settings.cache and settings.model else None
        self._failures_in_a_row = 0

    def fits(self, messages: Sequence[Message]) -> bool:
        return self._backend.fits(messages, self._settings.max_tokens)

    def ask(self, questions: Sequence[Question], on_done: Callable[[], object] = lambda: None) -> list[Reply]:
        """Return a reply for each question. One that failed has a `fault` instead of a text."""
        max_tokens, sampling = self._settings.max_tokens, Sampling(temperature=self._settings.temperature)
        replies = [self._cached(question) for question in questions]
        for _ in (reply for reply in replies if reply.fault is None):
            on_done()
        pending = [index for index, reply in enumerate(replies) if reply.fault]
        for attempt in range(self._settings.attempts):
            asked = [replace(questions[i], seed=derive_seed(questions[i].seed, attempt)) for i in pending]
            for place, reply in self._backend.complete(asked, max_tokens, sampling):
                index = pending[place]
                reply = replies[index] = self._judge(questions[index], reply, replies[index].tokens)
                if self._cache and reply.fault is None:
                    self._cache.put(questions[index], max_tokens, reply)
                if reply.fault != "refused" or attempt + 1 == self._settings.attempts:
                    on_done()
            pending = [index for index in pending if replies[index].fault == "refused"]
        return replies

    def _cached(self, question: Question) -> Reply:
        reply = self._cache.get(question, self._settings.max_tokens) if self._cache else None
        return reply if reply and question.accept(reply.text) else Reply(fault="failed")

    def _judge(self, question: Question, reply: Reply, spent: int) -> Reply:
        if reply.fault is None and not reply.text.strip():
            reply = replace(reply, fault="failed", cause="its reply is empty")
        self._failures_in_a_row = self._failures_in_a_row + 1 if reply.fault else 0
        if self._failures_in_a_row >= self._settings.max_failures:
            raise ServiceError(
                f"The model {self._settings} failed {self._failures_in_a_row} times in a row "
                f"({reply.cause}). Check it and its settings, then go on with --resume."
            )
        if reply.fault is None and not question.accept(reply.text):
            reply = Reply(tokens=reply.tokens, fault="refused", cause="its replies are not valid")
        return replace(reply, tokens=spent + reply.tokens)


class ChatModels:
    """Opens each model once, when it is first asked for."""

    def __init__(
        self, hardware: Hardware, sampler: SamplerSettings, policy: TokenPolicy | None = None
    ) -> None:
        self._hardware = hardware
        self._sampler = sampler
        self._local: dict[str | None, LocalBackend] = {}
        if policy:  # as a critic, it must not be told the task's system message and instruction
            bare = PromptSettings(template_kwargs=policy.chat.settings.template_kwargs)
            self._local[None] = LocalBackend(replace(policy.chat, settings=bare), policy.sampler)
        self._models: dict[ChatModelSettings, ChatModel] = {}

    def ask(
        self,
        settings: ChatModelSettings,
        questions: Sequence[Question],
        on_done: Callable[[], object] = lambda: None,
    ) -> list[Reply]:
        return self[settings].ask(questions, on_done) if questions else []

    def __getitem__(self, settings: ChatModelSettings) -> ChatModel:
        if settings not in self._models:
            self._models[settings] = ChatModel(settings, self._backend(settings))
        return self._models[settings]

    def _backend(self, settings: ChatModelSettings) -> Backend:
        if settings.url and settings.model:
            return ServerBackend(settings.model, settings).under(PromptSettings(), thinking=settings.thinking)
        if settings.model not in self._local:
            if settings.model is None:
                raise InputError("There is no policy here to ask. Name a model.")
            chat = ChatFormat.load(settings.model)
            sampler = open_saved_model(settings.model, chat, self._sampler, self._hardware)
            self._local[settings.model] = LocalBackend(chat, sampler)
        local = self._local[settings.model]
        return local if settings.thinking else local.without_thinking()


def check_chat_model(settings: ChatModelSettings) -> None:
    """Find a wrong name, address or key before the run starts, at the cost of one short reply."""
    if settings.url and settings.model:
        backend = ServerBackend(settings.model, settings)
        question = Question([Message(role="user", content="Say OK.")])
        ((_, reply),) = backend.complete([question], 16, Sampling(temperature=settings.temperature))
        if reply.fault:
            raise InputError(
                f"The model {settings} does not answer: {reply.cause}. Check the server and its address."
            )
    elif settings.model:
        ChatFormat.load(settings.model)


def check_judges(problems: Iterable[Problem]) -> None:
    """Try the chat models that the problems' verifiers will ask."""
    for judge in dict.fromkeys(model for task in tasks_of(problems) for model in task.verifier.chat_models()):
        check_chat_model(judge)
