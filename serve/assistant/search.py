"""Spending more tokens on one answer. The branches share their prefixes in the KV cache."""

import math
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

from llm.data.examples import Prompt
from llm.engine.request import Choice, Finish, Request, Sampling
from llm.errors import require
from llm.rl.episode import Episode
from llm.rl.reward_code import final_number
from serve.deltas import Delta
from serve.protocol import ChatBody, CompletionBody
from serve.work import Work

Scorer = Callable[[list[Episode]], Awaitable[list[float]]]
STEP_TOKENS = 64  # A step of reasoning is a line, or this much of one.
CITATION = re.compile(r"(?<=[\s\].])\[\d+(?:, ?\d+)*\]")
SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logit_bias"}


async def search(body: ChatBody, work: Work, scorer: Scorer | None) -> Delta:
    """The answer that wins, with its `score`: its reward, or its share of the votes."""
    assert body.search
    method, count = body.search.method, body.search.n
    require(not body.callable, 'search cannot go with tools: set tool_choice to "none"')
    if method == "vote":
        answers = await work.whole(body.but(n=count))
        score, best = _vote(answers, exact=body.answer_schema is not None)
    else:
        require(scorer, f"search by {method} needs a server with a --reward")
        assert scorer
        prompt = Prompt(work.served.render(body), work.served.conversation(body), {})
        grow = _best_of if method == "best_of" else _tree
        score, best = await grow(body, count, prompt, work, scorer)
    best.index, best.extras = 0, {"score": score}
    return best


def _vote(answers: list[Delta], exact: bool) -> tuple[float, Delta]:
    """By final numbers, or else by last lines. An answer that was cut off has not concluded."""

    def conclusion(answer: Delta) -> Hashable:
        if exact:
            return answer.text
        lines = CITATION.sub("", answer.text).splitlines()
        line = next((line for line in reversed(lines) if any(map(str.isalnum, line))), "")
        number = final_number(line)
        return line.strip(" .*").casefold() if number is None else number

    voters = [answer for answer in answers if answer.finish == "stop"] or answers
    votes = Counter(map(conclusion, voters))
    best = max(voters, key=lambda answer: votes[conclusion(answer)])
    return votes[conclusion(best)] / len(answers), best


async def _best_of(
    body: ChatBody, count: int, prompt: Prompt, work: Work, scorer: Scorer
) -> tuple[float, Delta]:
    answers = await work.whole(body.but(n=count))
    scores = await scorer([_episode(prompt, a.choices, a.text, str(a.finish)) for a in answers])
    return max(zip(scores, answers, strict=True), key=lambda pair: pair[0])


@dataclass(frozen=True)
class _Branch:
    choices: list[Choice]
    finish: Finish | None = None
    score: float = 0.0


async def _tree(
    body: ChatBody, count: int, prompt: Prompt, work: Work, scorer: Scorer
) -> tuple[float, Delta]:
    """A beam over steps: each round draws `count` of them, and the best branches go on."""
    unfit = ("response_format", "stop", "ignore_eos", "presence_penalty", "frequency_penalty")
    require(not any(getattr(body, n) for n in unfit), f"a tree search takes no {', '.join(unfit)}")
    require(body.most_tokens != 0, "a tree search needs max_tokens above 0")
    work.served.engine.check(Request(prompt.ids, Sampling(max_tokens=body.most_tokens)))
    model, width = work.served.engine.model, math.isqrt(count)
    room = body.most_tokens or work.served.engine.context - len(prompt.ids)
    beam, depth = [_Branch([])], 0
    while growing := [branch for branch in beam if not branch.finish]:
        copies, depth = count // len(growing), depth + 1
        step = CompletionBody(
            **body.model_dump(include=SAMPLING),
            prompt=[prompt.ids + [choice.id for choice in branch.choices] for branch in growing],
            max_tokens=min(STEP_TOKENS, *(room - len(branch.choices) for branch in growing)),
            n=copies,
            stop="\n",
            seed=None if body.seed is None else hash((body.seed, depth)),
            logprobs=body.top_logprobs,
        )
        grown: dict[tuple[int, ...], _Branch] = {}  # Equal branches would crowd the others out.
        for delta in await work.whole(step):
            choices = growing[delta.index // copies].choices + delta.choices
            cut: Finish | None = "length" if len(choices) >= room else None
            finish = "stop" if choices[-1].id in model.stop_ids else cut
            grown[tuple(choice.id for choice in choices)] = _Branch(choices, finish)
        scores = await scorer(
            [
                _episode(prompt, b.choices, model.tokenizer.decode(ids), b.finish or "length")
                for ids, b in grown.items()
            ]
        )
        scored = [
            _Branch(b.choices, b.finish, s) for b, s in zip(grown.values(), scores, strict=True)
        ]
        rivals = [branch for branch in beam if branch.finish] + scored
        beam = sorted(rivals, key=lambda branch: -branch.score)[:width]
    return beam[0].score, work.served.reread(prompt.ids, beam[0].choices, beam[0].finish)


def _episode(prompt: Prompt, choices: list[Choice], text: str, finish: str) -> Episode:
    return Episode(prompt, [c.id for c in choices], [c.logprob for c in choices], text, finish)
