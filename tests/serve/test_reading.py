"""Tool calls and reasoning, in templates that spell them as each family's own does."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest
import tokenizers

from llm.chat import Renderer
from llm.engine.engine import Engine, EngineSettings
from llm.engine.guide import Grammars
from llm.engine.request import Choice, Request, Sampling
from llm.messages import Conversation
from serve.deltas import Delta
from serve.protocol import Function
from serve.reading import Reader
from serve.syntax import Syntax
from tests.helpers import CONFIG, random_model, user

CALL = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}'
CALLS = {
    "qwen": "{% for c in m.tool_calls %}{{ '\n' if m.content or not loop.first }}<tool_call>\n"
    + CALL
    + "}\n</tool_call>{% endfor %}",
    "llama": "{% if m.tool_calls[1:] %}{{ raise_exception('one call') }}{% endif %}"
    "{% set c = m.tool_calls[0] %}" + CALL.replace('"arguments"', '"parameters"') + "}",
    "mistral": "[TOOL_CALLS][{% for c in m.tool_calls %}{{ ', ' if not loop.first }}"
    + CALL
    + ', "id": "{{ c.id }}"}{% endfor %}]',
}
TURNS = (
    "{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}{% if m.tool_calls %}CALLS{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '<think>\n' if think }}{% endif %}"
)
ARGUMENTS = [{}, {"n": -1.5}, {"a": {"b": [1, {}]}, "s": 'x"} \\ 日本🙂 <tool_call>'}]


@pytest.fixture(scope="module", params=["ours", *CALLS])
def renderer(request, tokenizer):
    if request.param == "ours":
        return Renderer(tokenizer)
    grown = tokenizers.Tokenizer.from_str(tokenizer.definition)
    grown.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    grown.add_special_tokens(["[TOOL_CALLS]", "<|python_tag|>"])
    template = TURNS.replace("CALLS", CALLS[request.param])
    return Renderer(replace(tokenizer, definition=grown.to_str(), chat_template=template))


def read(renderer, ids, finish="stop", prompt=(9,), dice=None):
    """With `dice`, the deltas are taken at random moments, as a stream takes them."""
    request, whole = Request(list(prompt), Sampling(stop_ids=(6,))), Delta(0)
    reader = Reader(0, request, [". no", "s\n!"], Syntax.of(renderer), {"f"})
    for count, id in enumerate(ids, 1):
        request.chosen.append(Choice(id, 0))
        request.finish = finish if count == len(ids) else None
        reader.read()
        if request.finish or (dice and dice.random() < 0.5):
            whole.extend(reader.take())
    calls = [(call.name, call.arguments) for call in whole.calls.values()]
    return whole.reasoning, whole.text, calls, whole.finish


def written(renderer, arguments=(), **message):
    calls = [{"id": "a" * 9, "function": {"name": "f", "arguments": a}} for a in arguments]
    message = {"role": "assistant", "content": "", **message} | (
        {"tool_calls": calls} if calls else {}
    )
    return renderer.tokenizer.encode_markup(renderer.answer_text(message, {}))


def test_what_a_template_writes_is_read_back_however_it_is_cut(renderer):
    syntax, dice = Syntax.of(renderer), random.Random(0)
    thought = "Hmm.\n\nYes" if syntax.think_ids else ""
    for arguments in [[a] for a in ARGUMENTS] + [ARGUMENTS] * (syntax.calls.between is not None):
        content = "Let me see." if syntax.calls.opening else ""
        ids = written(renderer, arguments, content=content, reasoning_content=thought)
        calls = [("f", json.dumps(a, ensure_ascii=False)) for a in arguments]
        for chunking in (None, dice, dice):
            assert read(renderer, ids, dice=chunking) == (thought, content, calls, "tool_calls")


def test_a_call_that_is_cut_off_loses_nothing(renderer):
    ids, whole = written(renderer, ARGUMENTS[2:]), json.dumps(ARGUMENTS[2], ensure_ascii=False)
    for end in range(4, len(ids)):
        _, text, calls, finish = read(renderer, ids[:end], "length", dice=random.Random(end))
        assert finish == "length"
        assert whole.startswith(calls[0][1].rstrip("\ufffd")) if calls else text.startswith("{")


@pytest.mark.parametrize(
    "text",
    [
        " a \n",
        '{"name": "Ann", "parameters": {}} and more',
        "<think> [TOOL_CALLS] <|tool_call|>",
        "{ no",
    ],
)
def test_text_that_only_looks_like_a_marker_or_a_call_stays_text(renderer, text):
    assert read(renderer, [*renderer.tokenizer.encode(text), 6]) == ("", text, [], "stop")


def test_a_call_with_its_keys_in_another_order_is_still_one(renderer):
    text = Syntax.of(renderer).calls.opening + '{"arguments": {"n": 1}, "name": "f"}<|end|>'
    assert read(renderer, renderer.tokenizer.encode_markup(text))[2] == [("f", '{"n": 1}')]


def test_reasoning_that_the_prompt_opened_is_returned_apart(renderer):
    if Syntax.of(renderer).think_ids:
        prompt = renderer.prompt(Conversation([user("a")], options={"think": True}))
        ids = renderer.tokenizer.encode_markup("so\n</think>\n\nyes<|end|>")
        assert read(renderer, ids, prompt=prompt) == ("so", "yes", [], "stop")
    else:
        assert read(renderer, written(renderer, content="yes")) == ("", "yes", [], "stop")


def test_even_a_random_model_makes_the_call_that_is_forced(renderer):
    tokenizer, syntax = renderer.tokenizer, Syntax.of(renderer)
    schema = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    schema["additionalProperties"] = False
    grammar = syntax.grammar([9], None, [Function(name="f", parameters=schema)], must_call=True)
    bias = {6: 5.0} | dict.fromkeys(syntax.think_ids or (), 6.0)
    requests = [
        Request([9], Sampling(seed=seed, stop_ids=(6,), logit_bias=bias), guide)
        for seed, guide in enumerate(Grammars(tokenizer, [6]).guides(grammar, 8))
    ]
    model = random_model(replace(CONFIG, vocab_size=tokenizer.size, context=999), tokenizer)
    for request in Engine(model, EngineSettings(precision="fp32")).run(requests):
        _, text, calls, finish = read(renderer, request.response, request.finish)
        assert (text, finish) == ("", "tool_calls")
        for _, arguments in calls:
            jsonschema.validate(json.loads(arguments), schema)
