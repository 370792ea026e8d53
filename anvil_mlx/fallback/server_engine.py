"""The engine over a llama-server subprocess. Turbo builds can be reached no other way.

A plain answer is one streamed request. With a schema or logprobs, each token is a request of its
own. The server's grammar skips parts of a schema, matches control tokens as text, and runs in the
loop that all slots share, where a hard schema stalls or crashes them all. Its stream has no
logprobs for a drafted token, or for one that ends inside a character.
"""

import json
import random
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace

from ..decoding.sampling import REPETITION_WINDOW
from ..engine import Prefill, Text
from ..errors import EngineError
from .engine import Drawn, Launch, LlamaCppEngine, Mask, Run
from .process import Json, ServerProcess
from .slots import ServerSlot, ServerSlots

# A GGUF's metadata and a machine's config.ini can change the server's defaults.
_FIXED = {
    "samplers": ["penalties", "top_k", "top_p", "min_p", "temperature"],
    "mirostat": 0,
    "dynatemp_range": 0,
    "ignore_eos": False,
    "cache_prompt": True,
    "repeat_last_n": REPETITION_WINDOW,
    # The server's own parser of replies fails on bytes that are not UTF-8. This one reads nothing.
    "chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}),
}
_FAVOUR = 1000.0  # a bias that no logit makes up for, and that float32 adds with little rounding
_SEEDS = 2**32 - 1  # that one asks for a random seed


class ServerEngine(LlamaCppEngine):
    def __init__(
        self, launch: Launch, command: Sequence[str], env: Mapping[str, str], recurrent: bool
    ) -> None:
        self._command, self._env = command, env
        self._starting = threading.Lock()
        self.process = ServerProcess(command, env)
        ctx, slots = min(launch.info.ctx, self.process.slot_ctx), self.process.slots
        self._slots = ServerSlots(slots, recurrent)
        pools = 1 if {"--kv-unified", "-kvu"} & set(command) else slots
        # --llama-args or the build may have left it less than was asked for.
        cells = launch.cells if ctx == launch.info.ctx else min(launch.cells, ctx * pools)
        super().__init__(
            replace(launch, info=replace(launch.info, ctx=ctx), slots=slots, cells=cells)
        )

    def events(self, run: Run) -> Generator[Prefill | Text]:
        request = run.request
        with self._slots.taken(request.tokens) as slot:
            if request.schema is not None or request.logprobs is not None:
                yield from self._stepped(run, slot)
                return
            if detour := slot.detour(request.tokens, self.vocabulary.size):
                yield from self._read(run, slot, detour)
            for event in self._streamed(run, slot, self._body(run, request.tokens, run.limit)):
                if not (detour and isinstance(event, Prefill)):
                    yield event

    def _stepped(self, run: Run, slot: ServerSlot) -> Iterator[Prefill | Text]:
        tokens, seeds = list(run.request.tokens), random.Random(run.request.sampling.seed)
        if start := tokens[:-1]:  # only a stream tells of progress
            yield from self._read(run, slot, slot.detour(start, self.vocabulary.size) or start)
        else:
            yield Prefill(0, 1)
        yield Prefill(len(tokens), len(tokens))

        def draw(allowed: "Mask | None") -> Drawn:
            drawn = self._draw(run, slot, tokens, allowed, seeds.randrange(_SEEDS))
            tokens.append(drawn.token)
            return drawn

        yield from self._token_by_token(run, draw)

    def _read(self, run: Run, slot: ServerSlot, tokens: Sequence[int]) -> Iterator[Prefill]:
        for event in self._streamed(run, slot, self._body(run, tokens, 1)):
            if isinstance(event, Prefill):
                yield Prefill(event.done, len(run.request.tokens))

    def _streamed(self, run: Run, slot: ServerSlot, body: Json) -> Iterator[Prefill | Text]:
        process, reading, slot.length = self._running(), False, None
        held: Json | None = None  # a token that may be the last: only the next chunk can say
        body |= {"stream": True, "return_progress": True, "id_slot": slot.number}
        for chunk in process.stream("/completion", body, run):
            if progress := chunk.get("prompt_progress"):
                if not reading:
                    reading = True
                    yield Prefill(progress["cache"], progress["total"])
                yield Prefill(progress["processed"], progress["total"])
            elif chunk["stop"]:
                slot.length = chunk["tokens_cached"]
                yield from self._ending(run, chunk, held)
                return
            else:
                if held:
                    yield from self._texts(run, held)
                may_end = not chunk["content"] or chunk["tokens"][-1] in self.vocabulary.ends
                held = chunk if may_end or chunk["tokens_predicted"] >= run.limit else None
                if not held:
                    yield from self._texts(run, chunk)
        raise process.failure()

    def _texts(self, run: Run, chunk: Json) -> list[Text]:
        """It sends nothing for a token that ends inside a character, and hides a control's text."""
        token, text = chunk["tokens"][-1], chunk["content"]
        # Some builds count a whole draft at its first token, but each unsent token has a byte.
        earlier_bytes = len(text.encode()) - len(self.vocabulary.piece(token))
        unsent = chunk["tokens_predicted"] - run.generated - 1
        if "\ufffd" not in text:  # which stands for any number of bytes
            unsent = min(unsent, earlier_bytes)
        return [*[Text("", -1)] * unsent, Text(text or self.vocabulary.decode([token]), token)]

    def _ending(self, run: Run, chunk: Json, held: Json | None) -> Iterator[Text]:
        timings = chunk.get("timings", {})
        run.drafted, run.accepted = timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)
        texts = self._texts(run, held) if held else []
        if not held or held["tokens_predicted"] < chunk["tokens_predicted"]:
            unsent = chunk["tokens_predicted"] - run.generated - len(texts)
            texts += [Text("", -1)] * max(unsent, 1)
        yield from texts[:-1]
        if chunk["stop_type"] == "limit":
            yield replace(texts[-1], finish_reason="length")
        else:
            yield replace(texts[-1], text="", finish_reason="stop")

    def _draw(
        self, run: Run, slot: ServerSlot, tokens: list[int], allowed: "Mask | None", seed: int
    ) -> Drawn:
        wanted = run.request.logprobs
        body = self._body(run, tokens, 1) | {
            "seed": seed,
            "return_tokens": True,
            "n_probs": 0 if wanted is None else max(wanted, 1),
            "response_fields": ["tokens", "stop_type", "completion_probabilities"],
        }
        if allowed is not None:
            body["logit_bias"] = _as_bias(allowed, run, tokens)
        reply = self._one_token(run, slot, body)
        [token], ends = reply["tokens"], reply["stop_type"] == "eos"
        if wanted is None:
            return Drawn(token, ends, [])
        if entries := reply.get("completion_probabilities"):
            own, likeliest = entries[0], entries[0]["top_logprobs"]
        else:
            own, likeliest = self._among_the_likeliest(run, slot, body, token)
        return Drawn(token, ends, [(e["id"], e["logprob"]) for e in (own, *likeliest[:wanted])])

    def _among_the_likeliest(
        self, run: Run, slot: ServerSlot, body: Json, token: int
    ) -> tuple[Json, list[Json]]:
        """A token that ends inside a character is listed only as a whole one's alternative."""
        forced = {"logit_bias": [(self.tokenize("a")[-1], _FAVOUR)], "repeat_penalty": 1}
        for count in body["n_probs"] + 20, body["n_probs"] + 2000, self.vocabulary.size:
            reply = self._one_token(run, slot, body | forced | {"n_probs": count})
            likeliest = reply["completion_probabilities"][0]["top_logprobs"]
            if own := next((entry for entry in likeliest if entry["id"] == token), None):
                return own, likeliest
        raise EngineError(f"llama-server gave no logprob for token {token}.")

    def _one_token(self, run: Run, slot: ServerSlot, body: Json) -> Json:
        if detour := slot.detour(body["prompt"], self.vocabulary.size):
            list(self._read(run, slot, detour))
        slot.length = None
        reply = self._running().ask("/completion", body | {"id_slot": slot.number}, run)
        slot.length = len(body["prompt"])
        return reply

    def _body(self, run: Run, tokens: Sequence[int], limit: int) -> Json:
        sampling = run.request.sampling
        return _FIXED | {
            "prompt": list(tokens),
            "n_predict": limit,
            "temperature": sampling.temp,
            # Greedy needs no other candidate.
            "top_k": min(sampling.top_k, self.vocabulary.size) if sampling.temp else 1,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "seed": -1 if sampling.seed is None else sampling.seed % _SEEDS,
            "repeat_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "logit_bias": list(run.request.logit_bias.items()),
        }

    def _tokenize(self, text: str, control: bool) -> list[int]:
        body = {"content": text, "add_special": False, "parse_special": control}
        return self._running().ask("/tokenize", body)["tokens"]

    def _unload(self) -> None:
        with self._starting:
            self.process.stop()

    def _running(self) -> ServerProcess:
        with self._starting:
            self._check_open()
            if not self.process.alive:
                self.process.stop()
                self.process = ServerProcess(self._command, self._env)
            return self.process


def _as_bias(allowed: Mask, run: Run, tokens: Sequence[int]) -> list[tuple[int, float]]:
    """The request's biases, with the forbidden tokens or the allowed ones, whichever are fewer."""
    own = run.request.logit_bias
    if allowed.mean() > 0.5:  # to the server, false is minus infinity
        return list(({**own} | dict.fromkeys((~allowed).nonzero()[0].tolist(), False)).items())
    # The repetition penalty will divide a recent token's favour too.
    recent, penalty = set(tokens[-REPETITION_WINDOW:]), run.request.sampling.repetition_penalty
    return [
        (token, own.get(token, 0) + _FAVOUR * (penalty if token in recent else 1))
        for token in allowed.nonzero()[0].tolist()
    ]
