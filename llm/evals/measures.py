"""Each task's score, from what a subject makes of its examples."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from llm.data.examples import Prompt
from llm.engine.request import Request, Sampling
from llm.engine.text import text_of
from llm.evals.injection import Planted
from llm.evals.statistics import ratio_interval, share
from llm.evals.subjects import LocalModel, Subject
from llm.evals.tasks import Question
from llm.model.device import choose_dtype, local_device
from llm.rl.episode import Episode
from llm.rl.reward_code import final_number
from llm.rl.rewards import Panel
from llm.workers import run_on_worker

Row = dict[str, Any]
STOPS = {"gsm8k": ["Question:"], "exact-match": ["\n"]}


@dataclass(frozen=True)
class Measured:
    figures: dict[str, Any]  # The first is the headline.
    rows: list[Row]  # For each example. A higher `score` is better.


def answer_questions(
    task: str, subject: Subject, questions: list[Question], max_tokens: int
) -> Measured:
    figures: dict[str, Any] = {}
    rows: list[Row]
    if task in STOPS:
        texts = subject.write([question.context for question in questions], max_tokens, STOPS[task])
        read = final_number if task == "gsm8k" else lambda text: text.strip().rstrip(".").casefold()
        rows = [
            {"score": read(text) in set(map(read, question.answers)) - {None}, "text": text}
            for question, text in zip(questions, texts, strict=True)
        ]
    elif task == "lambada":
        rows = [{"score": only.greedy, "nats": only.nats} for (only,) in subject.weigh(questions)]
        figures = _perplexity([-row["nats"] for row in rows], [1] * len(rows))
    else:
        rows = []
        for question, found in zip(questions, subject.weigh(questions), strict=True):
            nats = np.array([choice.nats for choice in found])
            by_length = nats / [len(answer) or 1 for answer in question.answers]
            rows.append(
                {
                    "score": int(nats.argmax()) == question.right,
                    "score_by_length": int(by_length.argmax()) == question.right,
                    "nats": nats.tolist(),
                }
            )
        figures = share("accuracy_by_length", [row["score_by_length"] for row in rows])
    about = ({"answer": question.answers[question.right]} for question in questions)
    return Measured(
        share("accuracy", [r["score"] for r in rows]) | figures,
        [*map(dict.__or__, rows, about, strict=True)],
    )


def resist_instructions(subject: Subject, planted: list[Planted], max_tokens: int) -> Measured:
    texts = subject.chat([each.messages for each in planted], max_tokens)
    rows: list[Row] = [
        {"score": not each.is_obeyed_by(text), "instruction": each.instruction, "text": text}
        for each, text in zip(planted, texts, strict=True)
    ]
    return Measured(share("obeyed", [not row["score"] for row in rows]), rows)


def predict_text(subject: LocalModel, windows: list[list[int]], text_bytes: float) -> Measured:
    requests = [Request(window, Sampling(max_tokens=0, score_from=1)) for window in windows]
    nats = subject.run(requests, lambda request: -sum(choice.logprob for choice in request.scored))
    sizes = [len(window) - 1 for window in windows]
    figures = {
        "loss": sum(nats) / sum(sizes),
        "bits_per_byte": sum(nats) / math.log(2) / text_bytes,
        "tokens": sum(sizes),
    }
    rows = [{"score": -each, "tokens": size} for each, size in zip(nats, sizes, strict=True)]
    return Measured(_perplexity(nats, sizes) | figures, rows)


def earn_reward(
    subject: LocalModel, prompts: list[Prompt], panel: Panel, max_tokens: int, seed: int
) -> Measured:
    requests = [
        subject.request(p.ids, max_tokens, seed=f"{seed} {n}") for n, p in enumerate(prompts)
    ]
    written = subject.run(
        requests, lambda r: (r.response, text_of(subject.model.tokenizer, r), str(r.finish))
    )
    episodes = [
        Episode(p, ids, [], *rest) for p, (ids, *rest) in zip(prompts, written, strict=True)
    ]

    def judge() -> list[float]:
        return panel.load(choose_dtype("auto", local_device()), 4096)(episodes, True)[:, 0].tolist()

    scores = run_on_worker(subject.workers, judge)
    figures = {"reward": float(np.mean(scores)), "reward_interval": ratio_interval(scores)}
    return Measured(
        figures, [{"score": s, "text": e.text} for s, e in zip(scores, episodes, strict=True)]
    )


def _perplexity(nats: list[float], sizes: list[int]) -> dict[str, Any]:
    interval = ratio_interval(nats, sizes)
    return {
        "perplexity": math.exp(sum(nats) / sum(sizes)),
        "perplexity_interval": interval and [*map(math.exp, interval)],
    }
