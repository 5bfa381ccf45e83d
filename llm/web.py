"""Calls to a service that takes and gives JSON."""

import json
import urllib.request
from typing import Any
from urllib.parse import urlsplit

KEY_VARIABLE = "RAYGPT_API_KEY"
LOOPBACK = ("localhost", "127.0.0.1", "::1")


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in LOOPBACK


def post_json(url: str, body: Any, key: str | None, seconds: float | None = None) -> Any:
    """The key does not follow a redirect, and a call to this machine takes no proxy."""
    data = json.dumps(body, default=str).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    if key:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    proxies = urllib.request.ProxyHandler({} if is_loopback(url) else None)
    with urllib.request.build_opener(proxies).open(request, timeout=seconds) as response:
        return json.load(response)
