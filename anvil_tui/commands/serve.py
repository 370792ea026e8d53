"""serve: the HTTP server."""

from typing import Annotated

import typer

from anvil_mlx.options import ALL_GROUPS
from anvil_mlx.store import catalog

from ..flags import (
    DEFAULT_PORT,
    LOOPBACK,
    ApiKey,
    Flags,
    Host,
    Port,
    model_argument,
    server_url,
    takes_flags,
)
from ..starting import start_engine


@takes_flags(*ALL_GROUPS)
def serve(
    model: Annotated[
        str | None, model_argument("Default: the registered model that each request names.")
    ] = None,
    host: Host = LOOPBACK,
    port: Port = DEFAULT_PORT,
    slots: Annotated[int, typer.Option(min=1, max=64, help="Requests that run at once.")] = 4,
    api_key: ApiKey = None,
    *,
    flags: Flags,
) -> None:
    """Serve OpenAI's and Anthropic's APIs. Sampling options are the defaults of requests."""
    from anvil_mlx.server.app import App
    from anvil_mlx.server.guards import is_loopback
    from anvil_mlx.server.models import Models, Served
    from anvil_mlx.server.serving import Server, listen

    with listen(host, port, api_key) as listener:
        only = None
        if model:
            entry = catalog.resolve(model, flags)
            only = Served(entry.display_name, start_engine(entry, slots), entry.flags)
        app = App(Models(flags, slots, only), api_key, public=not is_loopback(host))
        url = server_url(host, listener.getsockname()[1])
        greeting = f"Listening on {url} with {slots} slots. `anvil connect` sets up a client."
        Server(app).serve_on(listener, greeting)
