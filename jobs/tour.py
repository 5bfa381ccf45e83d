"""`raygpt tour`: ask the quickstart's models the same questions, through a live endpoint."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from rich.table import Table
from rich.text import Text

from jobs.sample_data import follows_rule
from llm.console import output
from llm.data.layouts import prompt_of
from llm.data.paths import find_files
from llm.data.readers import read_records
from llm.errors import require
from llm.messages import Message
from llm.runs import Result, improvement
from llm.web import KEY_VARIABLE, post_json
from serve.launch import endpoint
from serve.settings import ServeSettings

SHOWN = 4


@dataclass(frozen=True, kw_only=True)
class TourSettings:
    model: list[str]
    """The models, in the order in which they were trained."""
    data: list[str]
    """Files of prompts."""
    questions: int = 200
    """How many answers of each model the rule of `raygpt sample-data` judges."""
    max_tokens: int = 32


def tour(settings: TourSettings) -> Result:
    """Show a few answers side by side, and count those that follow the rule."""
    records = [record for file in find_files(settings.data) for record in read_records(file)]
    require(records and settings.questions > 0, "a tour needs --data, and --questions above 0")
    spread = records[:: max(1, len(records) // settings.questions)][: settings.questions]
    prompts = [prompt_of(record.fields).messages for record in spread]
    served = ServeSettings(model=settings.model, port=0)
    with endpoint(served, passing=True) as live, ThreadPoolExecutor(32) as pool:

        def ask(name: str, seed: int) -> str:
            return _ask(live.url, name, prompts[seed], seed, settings.max_tokens)

        seeds = range(len(prompts))
        answers = {name: list(pool.map(ask, [name] * len(seeds), seeds)) for name in served.names}

    table = Table("question", *answers, show_lines=True)
    for index in seeds[:: max(1, len(seeds) // SHOWN)][:SHOWN]:
        table.add_row(
            *map(Text, [prompts[index][-1]["content"], *(a[index] for a in answers.values())])
        )
    output.print(table)
    shares = {name: sum(map(follows_rule, texts)) / len(texts) for name, texts in answers.items()}
    *_, before, after = [0.0, *shares.values()]
    return {"follow_rule": shares} | improvement("answers that follow the rule", before, after)


def _ask(url: str, model: str, messages: list[Message], seed: int, max_tokens: int) -> str:
    body = {"model": model, "messages": messages, "seed": seed, "max_tokens": max_tokens}
    reply = post_json(f"{url}/v1/chat/completions", body, os.environ.get(KEY_VARIABLE), 120)
    return reply["choices"][0]["message"]["content"]
