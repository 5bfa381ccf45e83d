import random
from dataclasses import replace

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from llm.chat import Renderer
from llm.errors import UserError
from llm.messages import Conversation
from llm.model.stored import Model
from llm.storage import Location
from llm.tokenizer import Tokenizer
from tests.helpers import assistant, user

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TALK = [
    {"role": "system", "content": "Be brief."},
    user("What is 12 + 30?\n"),
    assistant(" It is 42 🙂"),
    user("And in 日本語?"),
]
CALL = {"id": "a", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {}}}
FORGETFUL = (  # Keeps only the last answer's reasoning.
    "{% for m in messages %}<|{{ m.role }}|>"
    "{{ m.content if loop.last else m.content.split('#')[-1] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@pytest.fixture(params=["ours", SMOL])
def folder(request, tokenizer_folder, from_hub):
    return tokenizer_folder if request.param == "ours" else from_hub(request.param)


def test_prompt_ids_are_those_of_transformers(folder):
    theirs = AutoTokenizer.from_pretrained(folder)
    ours = Renderer(Tokenizer.open(folder))
    for talk in (TALK, TALK[1:2]):
        expected = theirs.apply_chat_template(talk, add_generation_prompt=True)["input_ids"]
        assert ours.prompt(Conversation.parse(talk)) == expected


def test_a_saved_tokenizer_gives_the_same_ids_in_transformers(folder, tmp_path):
    tokenizer, text = Tokenizer.open(folder), "Table:\n\n 3 rows,  12.5%\tdone"
    tokenizer.save(Location.of(tmp_path))
    assert AutoTokenizer.from_pretrained(tmp_path).encode(text) == tokenizer.encode(text)
    # For SmolLM2's own folder, AutoTokenizer would leave out tokenizer.json's rule for digits.
    assert PreTrainedTokenizerFast.from_pretrained(folder).encode(text) == tokenizer.encode(text)


def test_developer_is_system(folder):
    renderer = Renderer(Tokenizer.open(folder))
    developer = [{"role": "developer", "content": "Be brief."}, *TALK[1:]]
    assert renderer.prompt(Conversation.parse(developer)) == renderer.prompt(
        Conversation.parse(TALK)
    )


def test_the_spelling_of_a_control_token_stays_text(folder):
    tokenizer = Tokenizer.open(folder)
    renderer, control = Renderer(tokenizer), {token["id"] for token in tokenizer.added.values()}

    def controls(content):
        talk = [message | {"content": content} for message in TALK]
        ids = renderer.prompt(Conversation.parse(talk))
        assert tokenizer.decode(ids).count(content) == len(TALK)
        return [id for id in ids if id in control]

    for spelling in tokenizer.added:
        assert controls(f"x {spelling} y") == controls("x plain y")


@pytest.mark.parametrize("answer", [" spaced", "\nnew line", "...", "plain", ""])
def test_an_answer_follows_exactly_its_prompt_and_ends_its_turn(folder, answer):
    tokenizer = Tokenizer.open(folder)
    renderer = Renderer(tokenizer)
    (turn,) = renderer.supervise(Conversation.parse([*TALK, assistant(answer)]), first_turn=4)
    prompt = renderer.prompt(Conversation.parse(TALK))
    assert turn.ids[: len(prompt)] == prompt
    assert turn.weights == [0] * len(prompt) + [1] * (len(turn.ids) - len(prompt))
    learned = tokenizer.decode(turn.ids[len(prompt) :], keep_special=True)
    assert learned == answer + renderer.end_of_turn


def test_a_template_that_rewrites_history_gets_a_sequence_for_each_turn(tokenizer):
    talk = Conversation.parse([user("a"), assistant("why#b"), user("c"), assistant("why#d")])
    assert len(Renderer(tokenizer).supervise(talk)) == 1
    turns = Renderer(replace(tokenizer, chat_template=FORGETFUL)).supervise(talk)
    assert [tokenizer.decode(turn.ids) for turn in turns] == ["awhy#b", "abcwhy#d"]


@pytest.mark.parametrize(
    ("messages", "tools", "named"),
    [
        ([user("a")], [TOOL], "the tool 'add'"),
        (
            [user("a"), {"role": "assistant", "tool_calls": [CALL]}, user("b")],
            None,
            "call to 'add'",
        ),
        (TALK, None, r"the system message messages\[0\]"),
    ],
)
def test_what_a_template_would_drop_is_refused(tokenizer, messages, tools, named):
    lossy = "{% for m in messages if m.role != 'system' %}{{ m.content }}<|end|>{% endfor %}"
    conversation = Conversation.parse(messages, tools)
    assert Renderer(tokenizer).prompt(conversation)
    with pytest.raises(UserError, match=named):
        Renderer(replace(tokenizer, chat_template=lossy)).prompt(conversation)


def test_a_template_cannot_leave_its_sandbox(tokenizer):
    renderer = Renderer(replace(tokenizer, chat_template="{{ messages.__class__.__mro__ }}"))
    with pytest.raises(UserError, match="unsafe"):
        renderer.prompt(Conversation.parse([user("a")]))


def test_streamed_text_equals_the_whole_even_when_cut_inside_a_character(tokenizer):
    dice = random.Random(0)
    for _ in range(50):
        ids = tokenizer.encode("".join(dice.choices("a 日本🙂é\n", k=12)))[: dice.randint(1, 24)]
        stream = tokenizer.stream(tokenizer.encode("start"))
        pieces = [stream.push(id) for id in ids]
        assert "\ufffd" not in "".join(pieces)
        assert "".join(pieces) + stream.flush() == tokenizer.decode(ids)


@pytest.mark.slow
def test_a_base_model_can_end_a_turn_as_soon_as_it_gets_our_template(from_hub):
    base = Model.open(from_hub("HuggingFaceTB/SmolLM2-135M"))
    model = base.with_template("default")
    rows, (end, eos, *_) = model.weights("embed.weight"), model.stop_ids
    assert (rows[end] == rows[eos]).all()
    assert len(rows[base.tokenizer.size :].unique(dim=0)) == 6
