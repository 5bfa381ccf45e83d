"""One load generator for any OpenAI-compatible endpoint. It is light, as it shares the cores."""

import asyncio
import json
import statistics
import time
from dataclasses import dataclass
from typing import Any

import aiohttp

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0}


@dataclass(frozen=True)
class Turn:
    ids: list[int]  # What it adds to the conversation so far.
    new_tokens: int


def drive(url: str, conversations: list[list[Turn]], clients: int) -> dict[str, float]:
    """Each client takes the next conversation as soon as it has finished one."""
    waits: list[float] = []
    queue = iter(conversations)

    async def client(http: aiohttp.ClientSession) -> None:
        for conversation in queue:
            prompt: list[int] = []
            for turn in conversation:
                prompt += turn.ids
                waits.append(await _ask(http, url, prompt, turn.new_tokens))

    async def all_clients() -> None:
        # llama-server closes a connection after a stream, without saying so.
        connector, patience = (
            aiohttp.TCPConnector(limit=0, force_close=True),
            aiohttp.ClientTimeout(),
        )
        async with aiohttp.ClientSession(connector=connector, timeout=patience) as http:
            await asyncio.gather(*(client(http) for _ in range(clients)))

    began = time.perf_counter()
    asyncio.run(all_clients())
    written = sum(turn.new_tokens for conversation in conversations for turn in conversation)
    return {
        "tokens_per_second": written / (time.perf_counter() - began),
        "first_token_seconds": statistics.median(waits),
    }


async def _ask(http: aiohttp.ClientSession, url: str, prompt: list[int], new_tokens: int) -> float:
    """Returns the time to the first token, having checked that all the work was done."""
    body: dict[str, Any] = {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True}
    body |= SAMPLING | {"stream": True, "stream_options": {"include_usage": True}}
    began, first, stream = time.perf_counter(), 0.0, b""
    async with http.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
        async for data in response.content.iter_any():
            first, stream = first or time.perf_counter(), stream + data
    usage = json.loads(stream.split(b"\n\n")[-3].removeprefix(b"data: "))["usage"]
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), new_tokens):
        raise SystemExit(f"{url} did other work than it was asked for: {usage}")
    return first - began
