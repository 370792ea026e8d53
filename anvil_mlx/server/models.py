"""The models that the server has loaded, within one memory budget."""

import gc
import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..budget import memory_budget
from ..chat.messages import Message
from ..chat.template import ChatTemplate
from ..chat.wishes import Wishes, wishes_from
from ..engine import Engine
from ..errors import AnvilError
from ..fitting import fit
from ..options import ModelOptions, build, options_of, overlay
from ..routing import open_engine
from ..store import registry
from .failures import HttpError

log = logging.getLogger(__name__)


class Served:
    """A loaded model. Its `flags` are the defaults of requests."""

    def __init__(
        self, name: str, engine: Engine, flags: Mapping[str, Any], memory: int = 0
    ) -> None:
        self.name, self.engine, self.memory = name, engine, memory
        self.users = 0
        self._flags = flags

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.engine)

    def with_defaults(self, wishes: Wishes) -> Wishes:
        defaults = wishes_from(self._flags)
        unset = [
            name
            for name in ("max_tokens", "think", "reasoning_budget")
            if getattr(wishes, name) is None
        ]
        return replace(
            wishes,
            sampling={**defaults.sampling, **wishes.sampling},
            stop=wishes.stop or defaults.stop,
            **{name: getattr(defaults, name) for name in unset},
        )

    def with_system(self, messages: list[Message]) -> list[Message]:
        system = self._flags.get("system")
        if not system or any(m["role"] in ("system", "developer") for m in messages[:1]):
            return messages
        return [{"role": "system", "content": system}, *messages]


class Models:
    """One model that answers to any name, or any registered model by its name.

    A request can only name a model: it never makes the server download or open a path.
    """

    def __init__(self, flags: Mapping[str, Any], slots: int, only: Served | None = None) -> None:
        self.slots = slots
        self.loaded = {only.name: only} if only else {}  # the least recently used first
        self._flags, self._only = flags, only
        self._budget = memory_budget(flags.get("memory")).bytes
        self._loading = threading.Lock()
        self._changed = threading.Condition()

    def names(self) -> list[str]:
        return [self._only.name] if self._only else registry.names()

    @contextmanager
    def using(self, asked: str) -> Iterator[Served]:
        served = self._acquire(self.name_for(asked))
        try:
            yield served
        finally:
            with self._changed:
                served.users -= 1
                self._changed.notify_all()

    def close(self) -> None:
        for served in list(self.loaded.values()):
            served.engine.close()

    def name_for(self, asked: str) -> str:
        try:
            return self._only.name if self._only else registry.match(asked)
        except AnvilError as error:
            raise HttpError(404, str(error), "model_not_found") from None

    def _acquire(self, name: str) -> Served:
        if served := self._take(name):
            return served
        with self._loading:
            return self._take(name) or self._load(name)

    def _take(self, name: str) -> Served | None:
        with self._changed:
            if served := self.loaded.pop(name, None):
                served.users += 1
                self.loaded[name] = served
            return served

    def _load(self, name: str) -> Served:
        entry = registry.get(name)
        flags = overlay(entry.flags, self._flags) | {"memory": self._budget}
        plan = fit(name, **{key: flags[key] for key in flags.keys() & options_of(ModelOptions)})
        # Room for every slot and a kept prefix, at full length.
        memory = min(
            self._budget, plan.total_bytes + self.slots * (plan.kv_bytes + plan.state_bytes)
        )
        if plan.fits_with_turboquant:
            self._make_room(memory)
        engine = open_engine(
            Path(entry.path), build(ModelOptions, flags | {"memory": memory}), self.slots
        )
        log.info("Loaded %s, with a context of %d.", name, engine.info.ctx)
        served = Served(name, engine, flags, memory)
        with self._changed:
            served.users += 1
            self.loaded[name] = served
        return served

    def _make_room(self, needed: int) -> None:
        while sum(served.memory for served in self.loaded.values()) + needed > self._budget:
            with self._changed:
                name = next(
                    (n for n, served in self.loaded.items() if not served.users),
                    next(iter(self.loaded)),
                )
                leaving = self.loaded.pop(name)  # so it gains no new users
                self._changed.wait_for(lambda: not leaving.users)  # noqa: B023
            leaving.engine.close()
            del leaving
            gc.collect()
            log.info("Unloaded %s to make room.", name)
