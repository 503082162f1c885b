"""Replies on disk, so that a resumed or repeated job does not pay for them again."""

import hashlib
import json
import logging
import uuid
from pathlib import Path

from tersely.chat import ChatModelSettings, Question, Reply
from tersely.storage.files import cache_folder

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
