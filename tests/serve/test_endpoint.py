"""The official client, against Ray Serve."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from urllib.parse import urlsplit

import grpc
import openai
import psutil
import pytest
import torch

from llm.chat import Renderer
from llm.messages import Conversation
from llm.storage import Location
from serve.launch import KEY_VARIABLE, ServeSettings, endpoint
from tests.helpers import CONFIG, CPU, outputs_of, random_model, raygpt, user

pytestmark = pytest.mark.slow
ASK = {"model": "chat", "messages": [user("Hello")], "max_tokens": 20, "seed": 1}


@pytest.fixture(scope="module")
def live(home, model_folder, tokenizer):
    endless = replace(CONFIG, context=1 << 20)  # Its requests run until they are cancelled.
    random_model(endless, replace(tokenizer, chat_template=None)).save(
        Location.of(home / "endless")
    )
    settings = ServeSettings(
        model=[model_folder, str(home / "endless")],
        name=["chat", "plain"],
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
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{live.url}/v1", api_key="secret", max_retries=0, http_client=http
    )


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
        ({"response_format": {"type": "json_object"}}, 400, "response_format is not supported"),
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
    assert [model.id for model in client.models.list()] == ["chat", "plain"]
    stranger = client.with_options(api_key="wrong")
    for call in (stranger.models.list, lambda: stranger.chat.completions.create(**ASK)):
        with pytest.raises(openai.AuthenticationError):
            call()
    assert stranger.get(f"{live.url}/health", cast_to=object) == {"status": "ok"}


@pytest.mark.parametrize("stream", [True, False])
def test_clients_that_hang_up_free_their_blocks(live, stream):
    def used():
        return live.replica.describe.remote().result()["plain"]["used_blocks"]

    def await_until(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    never_stop = {"max_tokens": 500_000, "logit_bias": {"0": -100}}
    body = json.dumps({"model": "plain", "prompt": "a", "stream": stream, **never_stop})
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
    listening = {
        (socket_.laddr.ip.removeprefix("::ffff:"), socket_.laddr.port)
        for process in psutil.Process().children(recursive=True)
        if process.status() != psutil.STATUS_ZOMBIE
        for socket_ in process.net_connections()
        if socket_.status == psutil.CONN_LISTEN
    }
    assert ("127.0.0.1", urlsplit(live.url).port) in listening
    for port in [port for address, port in listening if address != "127.0.0.1"]:
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=10)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
