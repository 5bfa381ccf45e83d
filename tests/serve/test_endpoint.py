"""The official client, against Ray Serve."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import grpc
import jsonschema
import openai
import psutil
import pydantic
import pytest
import torch
import yaml
from prometheus_client.parser import text_string_to_metric_families

from llm.chat import Renderer
from llm.evals.evaluate import EvalSettings, evaluate
from llm.messages import Conversation
from llm.storage import Location
from llm.web import KEY_VARIABLE
from serve.launch import endpoint
from serve.settings import ServeSettings
from tests.helpers import (
    CONFIG,
    CPU,
    await_until,
    client_for,
    fitting,
    outputs_of,
    random_model,
    raygpt,
    user,
    write_records,
)

pytestmark = pytest.mark.slow
ASK = {"model": "chat", "messages": [user("Hello")], "max_tokens": 20, "seed": 1}
SIZE = {"type": "object", "properties": {"size": {"enum": [1, 2.5]}}, "required": ["size"]}
SIZE |= {"additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SIZE}} for name in "ab"]


@pytest.fixture(scope="module")
def live(home, model_folder, tokenizer):
    endless = replace(CONFIG, context=1 << 20)  # Its requests run until they are cancelled.
    random_model(endless, replace(tokenizer, chat_template=None)).save(
        Location.of(home / "endless")
    )
    random_model(replace(CONFIG, context=1024), tokenizer).save(Location.of(home / "long"))
    settings = ServeSettings(
        model=[model_folder, str(home / "endless"), str(home / "long"), model_folder],
        name=["chat", "plain", "either", "either"],
        weight=[1, 1, 3, 1],
        log=str(home / "requests.log"),
        port=0,
        precision="fp32",
        max_batch=8,
        cache_tokens=1 << 20,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(KEY_VARIABLE, "secret")
        with endpoint(settings) as running:
            yield running


@pytest.fixture
def client(live):
    return client_for(live.url, "secret")


def test_a_chat_answer_is_the_models_own(client, model):
    reply = client.chat.completions.create(**ASK, temperature=0, logprobs=True, top_logprobs=2)
    ids = Renderer(model.tokenizer).prompt(Conversation(ASK["messages"]))
    asked, gpt = len(ids), model.build(CPU, torch.float32)
    for entry in reply.choices[0].logprobs.content:
        best = outputs_of(gpt, ids)[-1].log_softmax(0).topk(2)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(best.values, abs=1e-4)
        ids.append(int(best.indices[0]))
    assert reply.choices[0].message.content == model.tokenizer.decode(ids[asked:])
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (asked, len(ids))


def test_a_stream_adds_up_to_the_whole_answer(client):
    whole = client.chat.completions.create(**ASK, n=3)
    with client.chat.completions.stream(
        **ASK, n=3, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot
    answers = [[(c.message.content, c.finish_reason) for c in r.choices] for r in (whole, streamed)]
    assert answers[0] == answers[1]
    assert len(set(answers[0])) == 3
    assert streamed.usage == whole.usage


def test_a_stop_string_ends_a_completion_streamed_or_not(client):
    ask = {"model": "plain", "prompt": "Once", "max_tokens": 40, "seed": 3}
    text = client.completions.create(**ask).choices[0].text
    stop = text[15:19]
    whole = client.completions.create(**ask, stop=[stop])
    chunks = list(client.completions.create(**ask, stop=[stop], stream=True))
    assert (
        whole.choices[0].text == "".join(c.choices[0].text for c in chunks) == text.split(stop)[0]
    )
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"
    assert whole.usage.completion_tokens < 40


def test_echo_scores_prompts_of_ids(client, model):
    prompts = [[9, 50, 300, 41], [77, 78]]
    reply = client.completions.create(
        model="chat", prompt=prompts, max_tokens=0, echo=True, logprobs=1
    )
    for ids, choice in zip(prompts, reply.choices, strict=True):
        expected = outputs_of(model.build(CPU, torch.float32), ids).log_softmax(1)[
            range(len(ids) - 1), ids[1:]
        ]
        first, *rest = choice.logprobs.token_logprobs
        assert first is None
        assert rest == pytest.approx(expected.tolist(), abs=1e-4)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 0)


def test_many_clients_each_get_their_own_answer(client):
    def ask(seed):
        return client.chat.completions.create(**ASK | {"seed": seed}).choices[0].message.content

    alone = [ask(seed) for seed in range(5)]
    with ThreadPoolExecutor(30) as pool:
        assert list(pool.map(ask, [*range(5)] * 12)) == alone * 12


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"messages": [user("word " * 300)]}, 400, "context of 192"),
        ({"messages": [{"role": "bot", "content": "a"}]}, 400, "role 'bot'"),
        ({"temperature": 3}, 400, "temperature"),
        ({"n": 65}, 400, "64"),
        ({"logit_bias": {"999": 1}}, 400, "token ids"),
        ({"reasoning_effort": "low"}, 400, "reasoning_effort is not supported"),
        ({"messages": [user("word " * 10**6)]}, 400, "characters exceed the context of 192"),
        ({"logit_bias": dict.fromkeys(map(str, range(2000)), 1)}, 400, "at most 1024"),
        (
            fitting({"$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)}}),
            400,
            "1000 objects",
        ),
        (fitting({"type": "string", "pattern": "a?" * 999}), 400, "1000 characters"),
        (fitting({"type": "x"}), 400, "schema cannot be followed"),
        ({"tool_choice": "required"}, 400, "not in tools"),
        ({"extra_body": {"chat_template_kwargs": {"messages": []}}}, 400, "cannot set messages"),
        ({"model": "plain"}, 400, "no chat template"),
        ({"model": "other"}, 404, "the models are"),
        ({"user": "x" * (9 << 20)}, 413, "8 MB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_and_the_next_one_works(client, change, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as refusal:
        client.chat.completions.create(**ASK | change, stream=True)
    assert refusal.value.status_code == status
    assert client.chat.completions.create(**ASK).choices


def test_the_key_guards_everything_but_health(client, live):
    assert [model.id for model in client.models.list()] == ["chat", "plain", "either"]
    stranger = client.with_options(api_key="wrong")
    scrape = partial(stranger.get, f"{live.url}/metrics", cast_to=str)
    for call in (stranger.models.list, scrape, partial(stranger.chat.completions.create, **ASK)):
        with pytest.raises(openai.AuthenticationError):
            call()
    assert stranger.get(f"{live.url}/health", cast_to=object) == {"status": "ok"}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("prompt", ["a", "a b " * 30_000], ids=["in decode", "in prefill"])
def test_clients_that_hang_up_free_their_blocks(live, stream, prompt):
    def used():
        return sum(
            facts["used_blocks"] for facts in live.replica.describe.remote().result().values()
        )

    never_stop = {"max_tokens": 500_000, "ignore_eos": True}
    body = json.dumps({"model": "plain", "prompt": prompt, "stream": stream, **never_stop})
    head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\n"
    head += f"Content-Length: {len(body)}"
    with ExitStack() as connections:
        for _ in range(12):  # Eight run, and four wait.
            peer = socket.create_connection(("127.0.0.1", urlsplit(live.url).port))
            connections.enter_context(peer).sendall(f"{head}\r\n\r\n{body}".encode())
        await_until(lambda: used() > 24)
    await_until(lambda: used() == 0)


def test_an_open_address_needs_a_key_and_a_taken_port_is_named(live, model_folder, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE)
    places = {
        KEY_VARIABLE: ["--host=0.0.0.0", "--port=0"],
        "in use": ["--port", urlsplit(live.url).port],
    }
    for message, flags in places.items():
        refused = raygpt("serve", "--model", model_folder, *flags)
        assert refused.returncode == 2
        assert message in refused.stderr


def test_each_of_our_ports_is_on_loopback_or_wants_the_token(live):
    listening = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            ours = [s.laddr for s in process.net_connections() if s.status == psutil.CONN_LISTEN]
            listening |= {(ip.removeprefix("::ffff:"), port) for ip, port in ours}
    assert ("127.0.0.1", urlsplit(live.url).port) in listening
    for port in [port for address, port in listening if address != "127.0.0.1"]:
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=10)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.fixture
def roomy(client):
    """Asks one version by its label. Its context has room for tools."""
    label = next(iter(client.models.retrieve("either").versions))
    return ASK | {"model": label, "max_tokens": 300}


def test_an_answer_fits_its_schema(client, roomy):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "犬"]
        tame: bool

    reply = client.chat.completions.parse(**roomy, response_format=Pet, n=16)
    assert len({choice.message.parsed.model_dump_json() for choice in reply.choices}) > 1


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "b"}}])
def test_a_forced_call_is_read_back_streamed_or_not_and_can_be_answered(client, roomy, choice):
    ask = roomy | {"tools": TOOLS, "tool_choice": choice, "logit_bias": {"6": 3}}
    (whole,) = client.chat.completions.create(**ask).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**ask, stream=True):
        state.handle_chunk(chunk)
    (streamed,) = state.current_completion_snapshot.choices
    calls = [
        [(call.function.name, call.function.arguments) for call in side.message.tool_calls]
        for side in (whole, streamed)
    ]
    assert calls[0] == calls[1]
    assert whole.finish_reason == streamed.finish_reason == "tool_calls"
    for name, arguments in calls[0]:
        assert name in ("ab" if choice == "required" else "b")
        jsonschema.validate(json.loads(arguments), SIZE)
    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "3"}
    talk = {"messages": [*ask["messages"], whole.message, result], "tools": TOOLS, "max_tokens": 2}
    assert client.chat.completions.create(**roomy | talk).usage.prompt_tokens_details.cached_tokens


def test_a_split_follows_its_weights_and_sticks_to_a_user(client):
    def version(user):
        ask = ASK | {"model": "either", "max_tokens": 1, "user": str(user)}
        return client.chat.completions.create(**ask).system_fingerprint

    with ThreadPoolExecutor(8) as pool:
        versions = list(pool.map(version, [*range(100), *range(20)]))
    assert versions[100:] == versions[:20]
    assert 62 < sum(label.startswith("long@") for label in versions[:100]) < 88


def test_metrics_and_the_log_count_a_request_and_hold_no_prompt(client, live, home):
    def scrape():
        families = text_string_to_metric_families(client.get(f"{live.url}/metrics", cast_to=str))
        totals = {}
        for sample in (sample for family in families for sample in family.samples):
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals

    ask = ASK | {"messages": [user("A secret, " * 5)], "extra_headers": {"X-Request-Id": "mine"}}
    before, usages = scrape(), [client.chat.completions.create(**ask).usage for _ in range(2)]
    await_until(lambda: (home / "requests.log").read_text().count('"request_id": "mine"') == 2)
    assert "secret" not in (home / "requests.log").read_text()
    gained = {name[7:]: value - before[name] for name, value in scrape().items()}
    assert gained["prompt_tokens_total"] == 2 * usages[0].prompt_tokens
    assert gained["cached_prompt_tokens_total"] == usages[1].prompt_tokens_details.cached_tokens > 0
    assert gained["output_tokens_total"] == 2 * usages[0].completion_tokens
    assert gained["first_token_seconds_count"] == 2
    assert gained["token_gap_seconds_count"] == gained["output_tokens_total"] - 2


@pytest.mark.skipif("OPENAI_OPENAPI" not in os.environ, reason="set it to OpenAI's openapi.yaml")
def test_bodies_follow_the_specification(client, roomy):
    def with_nulls(node):
        if isinstance(node, dict):
            inner = {key: with_nulls(value) for key, value in node.items()}
            return {"anyOf": [inner, {"type": "null"}]} if node.get("nullable") is True else inner
        return list(map(with_nulls, node)) if isinstance(node, list) else node

    document = yaml.load(Path(os.environ["OPENAI_OPENAPI"]).read_bytes(), yaml.CSafeLoader)
    components = with_nulls(document["components"])

    def check(name, body):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft7Validator(schema).validate(body)

    chat, plain = client.chat.completions.with_raw_response, client.completions.with_raw_response
    for ask in ({"logprobs": True, "top_logprobs": 2}, {"tools": TOOLS, "tool_choice": "required"}):
        check("CreateChatCompletionResponse", json.loads(chat.create(**roomy | ask).text))
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in chat.create(**roomy | ask | usage).parse():
            check("CreateChatCompletionStreamResponse", chunk.to_dict())
    completion = plain.create(model="plain", prompt="a", logprobs=2)
    check("CreateCompletionResponse", json.loads(completion.text))
    check("ListModelsResponse", json.loads(client.models.with_raw_response.list().text))
    with pytest.raises(openai.BadRequestError) as refusal:
        chat.create(**ASK, n=99)
    check("ErrorResponse", refusal.value.response.json())


@pytest.mark.parametrize("task", ["multiple-choice", "exact-match"])
def test_an_endpoint_is_evaluated_like_its_model(live, model_folder, tmp_path, monkeypatch, task):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    records = [
        {"question": f"Is {n} é?", "choices": ["yes", "no 日"], "answer": "yes"} for n in range(5)
    ]
    data, rows = write_records(tmp_path / "a.jsonl", records), []
    for name, model in {"here": model_folder, "there": f"{live.url}/v1#chat"}.items():
        out = tmp_path / name
        evaluate(
            EvalSettings(
                model=model, data=[data], task=task, max_tokens=9, precision="fp32", out=str(out)
            )
        )
        rows.append(list(map(json.loads, out.read_text().splitlines())))
    for here, there in zip(*rows, strict=True):
        assert here.pop("nats", []) == pytest.approx(there.pop("nats", []), abs=1e-4)
        assert here == there
