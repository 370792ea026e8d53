"""connect: the settings that point a client at the server."""

import json
import shlex
from collections.abc import Callable
from typing import Annotated, NamedTuple

import typer

from anvil_mlx.errors import AnvilError
from anvil_mlx.store import lookup, registry

from ..flags import DEFAULT_PORT, LOOPBACK, ApiKey, AsJson, Host, Port, model_argument, server_url
from ..live import ServerUnreachableError, fetch_state
from ..terminal import print_json, say, visible


class Target(NamedTuple):
    url: str
    model: str
    ctx: int
    key: str

    @property
    def max_output(self) -> int:
        return min(self.ctx // 4, 32000)


def _exports(**variables: object) -> str:
    return "\n".join(
        f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()
    )


def _claude_code(to: Target) -> str:
    roles = (f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU"))
    return "# Run in a shell, then start `claude`.\n" + _exports(
        ANTHROPIC_BASE_URL=to.url,
        ANTHROPIC_AUTH_TOKEN=to.key,
        **dict.fromkeys((*roles, "CLAUDE_CODE_SUBAGENT_MODEL"), to.model),
        CLAUDE_CODE_AUTO_COMPACT_WINDOW=to.ctx,
        CLAUDE_CODE_ATTRIBUTION_HEADER=0,  # a first line that changes would defeat the prefix cache
    )


def _codex(to: Target) -> str:
    return f"""\
# Put in ~/.codex/config.toml, and run: {_exports(ANVIL_API_KEY=to.key)}
model = {json.dumps(to.model)}
model_provider = "anvil"
model_context_window = {to.ctx}

[model_providers.anvil]
name = "Anvil"
base_url = "{to.url}/v1"
env_key = "ANVIL_API_KEY"
wire_api = "responses\""""


def _opencode(to: Target) -> str:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Anvil",
        "options": {"baseURL": f"{to.url}/v1", "apiKey": to.key},
        "models": {to.model: {"limit": {"context": to.ctx, "output": to.max_output}}},
    }
    return json.dumps({"model": f"anvil/{to.model}", "provider": {"anvil": provider}}, indent=2)


def _open_webui(to: Target) -> str:
    return (
        f"# Run in a shell, then start Open WebUI. {to.model} has a context of {to.ctx} tokens.\n"
        + _exports(
            OPENAI_API_BASE_URL=f"{to.url}/v1", OPENAI_API_KEY=to.key, ENABLE_OLLAMA_API="false"
        )
    )


def _anythingllm(to: Target) -> str:
    return "# Put in AnythingLLM's .env, or enter under its Generic OpenAI provider.\n" + _exports(
        LLM_PROVIDER="generic-openai",
        GENERIC_OPEN_AI_BASE_PATH=f"{to.url}/v1",
        GENERIC_OPEN_AI_API_KEY=to.key,
        GENERIC_OPEN_AI_MODEL_PREF=to.model,
        GENERIC_OPEN_AI_MODEL_TOKEN_LIMIT=to.ctx,
        GENERIC_OPEN_AI_MAX_TOKENS=to.max_output,
    ).replace("export ", "")


CLIENTS: dict[str, Callable[[Target], str]] = {
    "claude-code": _claude_code,
    "codex": _codex,
    "opencode": _opencode,
    "open-webui": _open_webui,
    "anythingllm": _anythingllm,
}


def connect(
    client: Annotated[str, typer.Argument(help=f"{', '.join(CLIENTS)}.")],
    model: Annotated[str | None, model_argument("Default: the one served, or registered.")] = None,
    host: Host = LOOPBACK,
    port: Port = DEFAULT_PORT,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Print the settings that point a client at the server, with the true context size."""
    if client.lower() not in CLIENTS:
        raise AnvilError(f"There are no settings for {client!r}. Choose from {', '.join(CLIENTS)}.")
    url = server_url(host, port)
    target = Target(url, *_model_and_ctx(url, api_key, model), api_key or "anvil")
    settings = CLIENTS[client.lower()](target)
    if as_json:
        print_json({"url": url, "model": target.model, "ctx": target.ctx, "settings": settings})
    else:
        print(visible(settings))


def _model_and_ctx(url: str, api_key: str | None, asked: str | None) -> tuple[str, int]:
    """From the running server if it has the model loaded, else from the memory plan."""
    try:
        loaded = {model["name"]: model["ctx"] for model in fetch_state(url, api_key)["models"]}
    except ServerUnreachableError:
        loaded = {}
        say(f"No server answers at {url} yet. Start one with `anvil serve`.")
    if asked is None:
        choices = list(loaded)[-1:] or registry.names()
        if len(choices) != 1:
            raise AnvilError(
                f"Name a model after the client. Registered: {', '.join(choices) or 'none'}."
            )
        asked = choices[0]
    name = asked if asked in loaded else _served_name(asked, list(loaded))
    if name in loaded:
        return name, loaded[name]
    from anvil_mlx.api.fitting import fit

    return name, fit(name).ctx


def _served_name(asked: str, loaded: list[str]) -> str:
    """`anvil serve MODEL` calls a model that is not registered by its repository or its file."""
    if name := registry.exactly(asked):
        return name
    by_lower_case = {name.lower(): name for name in loaded}
    if asked.lower() in by_lower_case:
        return by_lower_case[asked.lower()]
    names, path, source = lookup.look_up(asked)
    if names:
        return names[0]
    if name := by_lower_case.get((path.name if path else str(source)).lower()):
        return name
    way_out = f"add {shlex.quote(asked)}" if path else f"pull hf:{source}"
    raise AnvilError(f"{asked} is neither being served nor registered. Run `anvil {way_out}`.")
