"""Load, lost replicas and new models, against Ray Serve."""

import asyncio
import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import aiohttp
import psutil
import pytest
from safetensors.torch import load_file, save_file

from llm.engine.engine import Engine
from llm.engine.request import Request, Sampling
from llm.errors import UserError
from llm.model.stored import Model
from llm.storage import Location
from serve.launch import endpoint
from serve.settings import ServeSettings
from tests.helpers import (
    CONFIG,
    assistant,
    await_until,
    background,
    client_for,
    living,
    random_model,
    user,
)

pytestmark = pytest.mark.slow
ENDLESS = {"model": "m", "max_tokens": 10**6, "stream": True, "extra_body": {"ignore_eos": True}}


def gauge(url, name):
    lines = client_for(url).get(f"{url}/metrics", cast_to=str).splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith(f"raygpt_{name}{{")]


def test_under_a_storm_each_request_gets_its_answer_or_a_429(model_folder):
    settings = ServeSettings(model=[model_folder], precision="fp32", max_batch=32, cache_tokens=640)
    model, dice = Model.open(model_folder), random.Random(0)
    prompts = [dice.choices(range(7, 400), k=dice.randint(1, 60)) for _ in range(200)]
    alone = [Request(p, Sampling(max_tokens=24, seed=seed)) for seed, p in enumerate(prompts)]
    list(Engine(model, settings).run(alone))
    outcomes = Counter()

    async def ask(http, url, seed, hangs_up):
        body = {"prompt": prompts[seed], "seed": seed, "max_tokens": 24, "ignore_eos": True}
        body |= {"stream": True, "logprobs": 0} | ({"max_tokens": 120} if hangs_up else {})
        async with http.post(f"{url}/v1/completions", json=body) as response:
            outcomes[response.status] += 1
            if response.status == 429:
                await asyncio.sleep(0.3)
                return
            if hangs_up:
                await response.content.readany()
                response.close()
                return
            events = [json.loads(e[6:]) for e in (await response.text()).split("\n\n")[:-2]]
        got = [p for event in events for p in event["choices"][0]["logprobs"]["token_logprobs"]]
        assert got == pytest.approx([choice.logprob for choice in alone[seed].chosen], abs=1e-4)

    async def storm(url, rounds):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:

            async def client(seed):
                for _ in range(rounds):
                    await ask(http, url, seed, dice.random() < 1 / 3)

            await asyncio.gather(*map(client, range(200)))

    flags = ["--precision=fp32", "--max-batch=32", "--cache-tokens=640", "--max-waiting=100"]
    with background(
        "serve", "--model", model_folder, "--port=0", "--log=/dev/null", *flags
    ) as server:
        url = next(line for line in server.stderr if line.startswith("serving")).split()[-1][:-3]
        (replica,) = living(psutil.Process(server.pid).children(recursive=True), "ServeReplica")
        asyncio.run(storm(url, 3))
        warm = replica.memory_info().rss
        asyncio.run(storm(url, 7))
        await_until(lambda: gauge(url, "cache_use") == [0])
        assert gauge(url, "preemptions")[0]
        assert replica.memory_info().rss < warm + 30e6
        server.terminate()
        assert server.wait() == 0
    assert outcomes.keys() == {200, 429}
    assert outcomes.total() == 2000
    assert outcomes[200] > 500


@pytest.fixture(scope="module")
def pair(home, tokenizer):
    for seed in range(2):
        endless = random_model(replace(CONFIG, context=1 << 20), tokenizer, seed)
        endless.save(Location.of(home / f"endless-{seed}"))
    settings = ServeSettings(
        model=[str(home / "endless-0")],
        name=["m"],
        port=0,
        replicas=2,
        precision="fp32",
        cache_tokens=1 << 20,
    )
    with endpoint(settings) as live:
        yield live.url, replace(settings, port=int(live.url.rpartition(":")[2]))


def test_each_turn_goes_to_the_replica_that_holds_the_last(pair):
    url, _ = pair
    for topic in range(16):
        talk = [user(f"{topic}: " + "tell me more, " * 5)]
        for turn in range(2):
            reply = client_for(url).chat.completions.create(model="m", messages=talk, max_tokens=1)
            assert bool(reply.usage.prompt_tokens_details.cached_tokens) == bool(turn)
            talk += [assistant("no"), user("why")]
    assert len([tokens for tokens in gauge(url, "prompt_tokens_total") if tokens]) == 2


def test_a_killed_replica_fails_only_the_requests_that_it_held(pair):
    (url, _), client, killed = pair, client_for(pair[0]), threading.Event()

    def survives(stream):
        try:
            with stream:
                after = (chunk for chunk in stream if killed.is_set())
                return len([chunk for _, chunk in zip(range(20), after, strict=False)]) == 20
        except Exception:
            return False

    streams = [client.completions.create(prompt=str(n), **ENDLESS) for n in range(16)]
    with ThreadPoolExecutor(16) as pool:
        outcomes = pool.map(survives, streams)
        await_until(lambda: sum(gauge(url, "running_sequences")) == 16)
        held = gauge(url, "running_sequences")
        living(psutil.Process().children(recursive=True), "ServeReplica")[0].kill()
        killed.set()
        assert sum(outcomes) in held
    for number in range(8):
        assert client.completions.create(model="m", prompt=str(number), max_tokens=2).choices


def test_a_new_model_takes_over_with_no_request_failing_unless_it_is_broken(pair, home):
    (url, settings), versions, done = pair, [], threading.Event()
    client, settings = client_for(url), replace(settings, replicas=1)
    Model.open(settings.model[0]).save(Location.of(home / "broken"))
    tensors = load_file(file := home / "broken" / "model.safetensors")
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"][1:].clone()}, file)

    def keep_asking():
        while not done.wait(0.1):
            versions.append(client.completions.create(model="m", prompt="a").system_fingerprint)

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(keep_asking)
        try:
            broken = endpoint(replace(settings, model=[str(home / "broken")]))
            with pytest.raises(UserError, match=r"did not load.*disagrees with config"), broken:
                pass
            stream = client.completions.create(prompt="a", **ENDLESS)
            swapping = pool.submit(
                endpoint(replace(settings, model=[str(home / "endless-1")])).__enter__
            )
            with stream:  # The old replica carries it until the new one has taken over.
                assert (
                    next(c for c in stream if versions[-1] != versions[0]).system_fingerprint
                    == versions[0]
                )
            swapping.result()
        finally:
            done.set()
        asking.result()
    assert [label.split("@")[0] for label in dict.fromkeys(versions)] == ["endless-0", "endless-1"]
