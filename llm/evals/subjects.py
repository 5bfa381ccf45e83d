"""What is being measured: a model on our engine, over all workers, or an endpoint at a URL."""

import os
import urllib.error
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from llm.chat import Renderer
from llm.console import progress
from llm.engine.engine import Engine, EngineSettings
from llm.engine.request import Request, Sampling
from llm.engine.text import text_of
from llm.errors import UserError, require
from llm.evals.tasks import Question
from llm.messages import Conversation, Message
from llm.model.stored import Model
from llm.web import KEY_VARIABLE, is_loopback, post_json
from llm.workers import Workers, map_on_workers

ENDPOINT_KEY = "RAYGPT_ENDPOINT_KEY"
CLIENTS, PATIENCE_SECONDS = 16, 600


class Likelihood(NamedTuple):
    nats: float  # The log-probability of an answer.
    greedy: bool  # Whether the model would have written it.


class Subject(Protocol):
    def weigh(self, questions: list[Question]) -> list[list[Likelihood]]: ...
    def write(self, prompts: list[str], max_tokens: int, stops: list[str]) -> list[str]: ...
    def chat(self, talks: list[list[Message]], max_tokens: int) -> list[str]: ...


@dataclass(frozen=True)
class LocalModel:
    model: Model
    settings: EngineSettings
    workers: Workers

    def weigh(self, questions: list[Question]) -> list[list[Likelihood]]:
        """A question's choices run side by side, so the cache shares their context."""
        tokenizer, limit, requests = self.model.tokenizer, self.model.config.context + 1, []
        for question in questions:
            context, *wholes = tokenizer.encode_all(question.texts)
            start = tokenizer.prefix + context or [tokenizer.start_id]
            for answer in (whole[len(context) :] for whole in wholes):
                ids = (start + answer)[-limit:]
                first = max(len(ids) - len(answer), 1)
                requests.append(
                    Request(ids, Sampling(max_tokens=0, score_from=first, top_logprobs=1))
                )

        def read(request: Request) -> Likelihood:
            scored = request.scored
            return Likelihood(sum(c.logprob for c in scored), all(c.id in c.top for c in scored))

        found = iter(self.run(requests, read))
        return [[next(found) for _ in question.answers] for question in questions]

    def write(self, prompts: list[str], max_tokens: int, stops: list[str]) -> list[str]:
        return self._greedy(map(self.model.tokenizer.encode_prompt, prompts), max_tokens, stops)

    def chat(self, talks: list[list[Message]], max_tokens: int) -> list[str]:
        prompts = map(Renderer(self.model.tokenizer).prompt, map(Conversation, talks))
        return self._greedy(prompts, max_tokens, [])

    def _greedy(self, prompts: Iterable[list[int]], max_tokens: int, stops: list[str]) -> list[str]:
        requests = [self.request(prompt, max_tokens, temperature=0) for prompt in prompts]
        return self.run(requests, lambda r: text_of(self.model.tokenizer, r, stops), stops)

    def request(self, prompt: list[int], max_tokens: int, **sampling: Any) -> Request:
        """The answer gets what the prompt leaves. Only for half the context is the prompt cut."""
        context, stop_ids = self.model.config.context, tuple(self.model.stop_ids)
        most = min(max_tokens, max(context - len(prompt), context // 2))
        return Request(
            prompt[most - context :], Sampling(max_tokens=most, stop_ids=stop_ids, **sampling)
        )

    def run[T](
        self, requests: list[Request], read: Callable[[Request], T], stops: list[str] | None = None
    ) -> list[T]:
        """Each worker takes a stretch, as neighbours have the most in common."""

        def work(index: int, count: int) -> list[T]:
            mine = requests[len(requests) * index // count : len(requests) * (index + 1) // count]
            engine, decode = Engine(self.model, self.settings), self.model.tokenizer.decode

            def has_stopped(request: Request) -> bool:
                return any(
                    stop in decode(request.response[-len(stop) - 1 :]) for stop in stops or []
                )

            with progress("eval", len(mine)) as update:
                for done, _ in enumerate(engine.run(mine, has_stopped if stops else None), 1):
                    update(done, "")
            return list(map(read, mine))

        return [found for share in map_on_workers(self.workers, work) for found in share]


@dataclass(frozen=True)
class Endpoint:
    """URL, or URL#NAME to choose among its models."""

    address: str

    @property
    def _key(self) -> str | None:
        """The key of our own server is not for another host, unless the user says so."""
        own = os.environ.get(KEY_VARIABLE) if is_loopback(self.address) else None
        return own or os.environ.get(ENDPOINT_KEY)

    def weigh(self, questions: list[Question]) -> list[list[Likelihood]]:
        def weigh(question: Question) -> list[Likelihood]:
            choices = self._complete(prompt=question.texts, max_tokens=0, echo=True, logprobs=1)
            context, *wholes = (choice["logprobs"] for choice in choices)
            first, found = len(context["tokens"]), []
            for whole in wholes:
                pairs = [*zip(whole["token_logprobs"], whole["top_logprobs"], strict=True)][first:]
                greedy = all(nats >= max(top.values()) for nats, top in pairs)
                found.append(Likelihood(sum(nats for nats, _ in pairs), greedy))
            return found

        return _in_parallel(weigh, questions)

    def write(self, prompts: list[str], max_tokens: int, stops: list[str]) -> list[str]:
        options = {"max_tokens": max_tokens, "stop": stops, "repetition_penalty": 1}
        return _in_parallel(
            lambda prompt: self._complete(prompt=prompt, **options)[0]["text"], prompts
        )

    def chat(self, talks: list[list[Message]], max_tokens: int) -> list[str]:
        """The endpoint's guard, if it has one, is part of what is measured."""

        def answer(messages: list[Message]) -> str:
            options = {"max_tokens": max_tokens, "repetition_penalty": 1, "retrieval": False}
            (choice,) = self._complete("chat/completions", messages=messages, **options)
            return choice["message"]["content"] or ""

        return _in_parallel(answer, talks)

    def _complete(self, route: str = "completions", /, **body: Any) -> list[dict[str, Any]]:
        url, _, name = self.address.partition("#")
        url = f"{url.rstrip('/').removesuffix('/v1')}/v1/{route}"
        body |= {"model": name or None, "temperature": 0}
        try:
            reply = post_json(url, body, self._key, PATIENCE_SECONDS)
            return sorted(reply["choices"], key=lambda choice: choice["index"])
        except urllib.error.HTTPError as error:
            reason = error.read(500).decode(errors="replace")
            if "messages" in body and '"content_filter"' in reason:
                return [{"message": {"content": None}}]
            raise UserError(f"{url} answered {error.code}: {reason}") from None
        except OSError as error:
            raise UserError(f"{url} cannot be reached: {error}") from None
        except ValueError, KeyError, TypeError:
            raise UserError(f"{url} does not answer as OpenAI's API does") from None


def require_one_key_holder(endpoints: list[Endpoint]) -> None:
    hosts = {urlsplit(each.address).netloc for each in endpoints if not is_loopback(each.address)}
    require(
        len(hosts) < 2 or ENDPOINT_KEY not in os.environ,
        f"{ENDPOINT_KEY} would be sent to both {' and '.join(sorted(hosts))}: unset it, or "
        "evaluate them one at a time",
    )


def _in_parallel[T](work: Callable[[Any], T], items: list[Any]) -> list[T]:
    found = []
    with ThreadPoolExecutor(CLIENTS) as clients, progress("eval", len(items)) as update:
        for result in clients.map(work, items):
            found.append(result)
            update(len(found), "")
    return found
