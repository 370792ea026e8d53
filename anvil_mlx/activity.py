"""A running account of answers, in the plain form that the dashboard reads."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from .engine import Done, Engine

_TOTALS = "prompt_tokens", "cached_tokens", "generated_tokens", "drafted", "accepted"
_IN_EFFECT = "engine", "kernels", "ctx", "type_k", "type_v", "draft", "ranks"


class Activity:
    def __init__(self) -> None:
        self.totals = Counter(dict.fromkeys(("requests", "prefix_hits", *_TOTALS), 0))
        self.recent: deque[dict[str, float | None]] = deque(maxlen=60)

    def record(self, done: Done, first_token_seconds: float | None) -> None:
        self.totals.update({name: getattr(done, name) for name in _TOTALS})
        self.totals.update(requests=1, prefix_hits=done.cached_tokens > 0)
        speeds = {"prefill_tps": done.prefill_tps, "decode_tps": done.decode_tps}
        self.recent.append({"first_token_seconds": first_token_seconds, **speeds})


def in_effect(engine: Engine) -> dict[str, object]:
    return {name: getattr(engine.info, name) for name in _IN_EFFECT}


def live_state(engines: Mapping[str, Engine], activity: Activity) -> dict[str, Any]:
    models = []
    for name, engine in engines.items():
        stats = engine.stats()
        slots = {"active": [slot._asdict() for slot in stats.active]}
        models.append({"name": name} | in_effect(engine) | asdict(stats) | slots)
    return {"models": models, "totals": dict(activity.totals), "recent": list(activity.recent)}
