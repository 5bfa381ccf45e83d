"""The one place where messages become tokens and loss weights, for training and serving alike."""

import copy
import json
import re
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from importlib import resources
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llm.errors import UserError, require
from llm.messages import Conversation, Message
from llm.storage import Location
from llm.tokenizer import NAMED_TOKENS, SECRET, Tokenizer

DEFAULT_TEMPLATE = (resources.files("llm") / "chat_template.jinja").read_text(encoding="utf-8")
CONTROL_TOKENS = (
    "<|developer|>",
    "<|user|>",
    "<|assistant|>",
    "<|tool|>",
    "<|tool_call|>",
    "<|end|>",
)


@dataclass(frozen=True)
class Supervised:
    ids: list[int]
    weights: list[float]  # 1 where the model learns to produce the id, otherwise 0.


def with_template(tokenizer: Tokenizer, choice: str) -> Tokenizer:
    """Apply --chat-template: "default" for ours, with its control tokens, or a Jinja file."""
    if choice == "default":
        return replace(
            tokenizer.with_control_tokens(CONTROL_TOKENS), chat_template=DEFAULT_TEMPLATE
        )
    file = Location.of(choice)
    require(file.is_file(), f"--chat-template {choice}: no such file")
    return replace(tokenizer, chat_template=file.read_text().replace("\r\n", "\n"))


class Renderer:
    def __init__(self, tokenizer: Tokenizer, today: datetime | None = None) -> None:
        """`today` fixes the date that some templates insert, so that a run can be repeated."""
        if tokenizer.chat_template is None:
            raise UserError("the model has no chat template: give it one with --chat-template")
        self.tokenizer = tokenizer
        self._template = _compile(tokenizer.chat_template)
        self._variables = {name: tokenizer.settings.get(name) or "" for name in NAMED_TOKENS}
        self._variables["strftime_now"] = lambda form: (today or datetime.now()).strftime(form)

    def prompt(self, conversation: Conversation) -> list[int]:
        """The ids after which the model writes its next turn."""
        self._refuse_drops(conversation)
        return self.tokenizer.encode_markup(self._render(conversation, open_turn=True))

    def supervise(self, conversation: Conversation, first_turn: int = 0) -> list[Supervised]:
        """Put each assistant turn from `first_turn` on after exactly the ids of its prompt.

        That is one sequence, unless the template rewrites earlier turns as the talk goes on.
        """
        sequences: list[Supervised] = []
        messages = conversation.messages
        turns = [
            index
            for index in range(max(first_turn, 1), len(messages))
            if messages[index]["role"] == "assistant" and messages[index].get("weight", 1)
        ]
        if turns:
            self._refuse_drops(conversation.before(turns[-1]))
        for index in turns:
            prompt_text = self._render(conversation.before(index), open_turn=True)
            prompt = self.tokenizer.encode_markup(prompt_text)
            text = self.answer_text(messages[index], conversation.options, index)
            answer = self._answer_ids(prompt_text, prompt, text)
            continues = sequences and prompt[: len(sequences[-1].ids)] == sequences[-1].ids
            weights = sequences.pop().weights if continues else []
            weights += [0.0] * (len(prompt) - len(weights)) + [1.0] * len(answer)
            sequences.append(Supervised(prompt + answer, weights))
        return sequences

    @cached_property
    def end_of_turn(self) -> str:
        """The first added token that the template puts after an answer, or else end of text."""
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": SECRET}]
        after = self._render(Conversation(exchange), open_turn=False).rpartition(SECRET)[2]
        token = self.tokenizer.spellings.search(after)
        return token[0] if token else str(self.tokenizer.settings["eos_token"])

    def answer_text(self, message: Message, options: dict[str, Any], index: int = 1) -> str:
        """What the model must write for this message, up to its end of turn.

        It is rendered after a stand-in question: some templates move the system text to the last
        question, so that a real conversation does not start with its own prompt.
        """
        question = Conversation([{"role": "user", "content": "?"}], options=options)
        exchange = question.then(message)
        self._refuse_drops(exchange, open_turn=False, first_index=index - 1)
        prompt = self._render(question, open_turn=True)
        whole = self._render(exchange, open_turn=False)
        require(whole.startswith(prompt), "the chat template's answers do not follow its prompts")
        return whole[len(prompt) :].rsplit(self.end_of_turn, 1)[0] + self.end_of_turn

    def _answer_ids(self, prompt_text: str, prompt: list[int], answer: str) -> list[int]:
        joined = self.tokenizer.encode_markup(prompt_text + answer)
        if joined[: len(prompt)] == prompt:
            return joined[len(prompt) :]
        # The answer's start merged with the prompt's end. A token between them prevents that.
        return self.tokenizer.encode_markup(self.end_of_turn + answer)[1:]

    def _refuse_drops(
        self, conversation: Conversation, open_turn: bool = True, first_index: int = 0
    ) -> None:
        """Tag each message, call and tool, and look for the tags in the template's output."""
        tagged = copy.deepcopy(conversation)
        names: dict[str, str] = {}

        def tag(holder: dict[str, Any], key: str, name: str) -> None:
            mark = f"{SECRET}2{len(names):07}"
            holder[key] += mark
            names[mark] = name

        for index, message in enumerate(tagged.messages, first_index):
            for call in message.get("tool_calls", []):
                tag(call["function"], "name", f"the call to {call['function']['name']!r}")
            if message["content"]:
                tag(message, "content", f"the {message['role']} message messages[{index}]")
        for tool in tagged.tools:
            tag(tool["function"], "name", f"the tool {tool['function']['name']!r}")
        seen = set(re.findall(rf"{SECRET}2\d{{7}}", self._render(tagged, open_turn)))
        for mark, name in names.items():
            require(mark in seen, f"the model's chat template would drop {name}")

    def _render(self, conversation: Conversation, open_turn: bool) -> str:
        # An assistant may write added tokens that are not special, such as <think>.
        messages = [self._hide(m, m["role"] == "assistant") for m in conversation.messages]
        tools = self._hide(conversation.tools, special_only=False) or None
        ours = {"messages": messages, "tools": tools, "add_generation_prompt": open_turn}
        for name in conversation.options.keys() & (ours | self._variables):
            raise UserError(f"chat_template_kwargs cannot set {name}")
        try:
            options = self._hide(conversation.options, special_only=False)
            return self._template.render(options | ours | self._variables)
        except (jinja2.TemplateError, TypeError) as error:
            raise UserError(f"the model's chat template refuses this: {error}") from None

    def _hide(self, value: Any, special_only: bool) -> Any:
        if isinstance(value, str):
            return self.tokenizer.hide(value, special_only)
        if isinstance(value, list):
            return [self._hide(item, special_only) for item in value]
        if isinstance(value, dict):
            return dict(self._hide([list(pair) for pair in value.items()], special_only))
        return value


def _compile(source: str) -> jinja2.Template:
    """Compile in the dialect that transformers gives templates."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    # {% generation %} only marks spans for transformers' masks. A bare scope prints the same.
    source = re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", source)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"line {error.lineno} of the chat template: {error.message}") from None
