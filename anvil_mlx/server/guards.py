"""Who may talk to the server."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.requests import Request

from .failures import HttpError


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def check_caller(request: Request, api_key: str | None, public: bool) -> None:
    """A web page can reach loopback: its Origin gives it away, or its Host if it rebinds DNS."""
    origin = request.headers.get("origin")
    if origin is not None and not is_loopback(_hostname(origin)):
        raise HttpError(403, "Requests from web pages are refused.")
    if not public and not is_loopback(_hostname(f"//{request.headers.get('host', '')}")):
        raise HttpError(403, "This server answers only to localhost. See --host and --api-key.")
    if api_key and request.scope["path"] != "/health":
        bearer = request.headers.get("authorization", "").partition(" ")[2]
        offered = bearer, request.headers.get("x-api-key", "")
        if not any(secrets.compare_digest(key.encode(), api_key.encode()) for key in offered):
            raise HttpError(401, "The API key is missing or wrong.", "invalid_api_key")


def _hostname(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None
