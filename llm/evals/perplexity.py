"""`raygpt eval`: measure a model on held-out text."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from llm.console import output, progress
from llm.data.feeds import WindowFeed
from llm.data.readers import find_files, read_documents
from llm.data.shards import Shards
from llm.engine.engine import Engine, EngineSettings
from llm.engine.request import Request, Sampling
from llm.errors import require
from llm.model.stored import Model
from llm.runs import Result
from llm.sharing import require_shared
from llm.workers import request_workers, run_on_worker

SCORING = Sampling(max_tokens=0, score_from=1)


@dataclass(frozen=True, kw_only=True)
class EvalSettings(EngineSettings):
    model: str
    """A stage's --out, a checkpoint, a Hugging Face folder or a hub name."""
    data: list[str]
    """Text files, files of records, or shards, whose validation split is used."""
    task: Literal["perplexity"] = "perplexity"
    seq_len: int | None = None
    """The length of a window. Default: the model's context, and at most 4096."""
    text_column: str = "text"
    """The field of a record that holds its text."""


def evaluate(settings: EvalSettings) -> Result:
    """Every token is scored once, in windows that do not overlap or span documents."""
    in_shards = len(settings.data) == 1 and Shards.are_at(settings.data[0])
    files = {} if in_shards else find_files(settings.data)
    model = Model.open(settings.model).as_writer()
    context, tokenizer = model.config.context, model.tokenizer
    length = min(context, 4096) if settings.seq_len is None else settings.seq_len
    require(0 < length <= context, f"--seq-len must be from 1 to the model's context of {context}")

    if in_shards:
        windows, size = _from_shards(settings, model, length)
    else:
        texts = [d.text for file in files for d in read_documents(file, settings.text_column)]
        size = sum(len(text.encode()) for text in texts)
        documents = ([tokenizer.start_id, *ids] for ids in tokenizer.encode_all(texts))
        windows = [
            ids[i : i + length + 1] for ids in documents for i in range(0, len(ids) - 1, length)
        ]
    require(windows, "--data holds no text to measure")

    require_shared(model.files_to_share)
    nats, tokens = run_on_worker(request_workers(1), lambda: _score(model, settings, windows))
    perplexity, bits = math.exp(nats / tokens), nats / math.log(2) / size
    output.print(f"perplexity {perplexity:.3f}, {bits:.4f} bits a byte, over {tokens:,} tokens")
    return {
        "perplexity": perplexity,
        "loss": nats / tokens,
        "bits_per_byte": bits,
        "tokens": tokens,
        "examples": len(windows),
    }


def _score(model: Model, settings: EvalSettings, windows: list[list[int]]) -> tuple[float, int]:
    nats, tokens = 0.0, 0
    requests = (Request(window, SCORING) for window in windows)
    with progress("eval", len(windows)) as update:
        for done, request in enumerate(Engine(model, settings).run(requests), 1):
            nats -= sum(choice.logprob for choice in request.scored)
            tokens += len(request.scored)
            update(done, f"loss {nats / tokens:.3f}")
    return nats, tokens


def _from_shards(
    settings: EvalSettings, model: Model, length: int
) -> tuple[list[list[int]], float]:
    """The windows on which pretraining reports its validation loss, and their bytes."""
    shards = Shards.open(settings.data[0])
    shards.require_tokenizer(model.tokenizer, settings.model)
    stream = shards.stream("validation")
    require(stream.tokens, f"{shards.folder} has no validation split")
    feed = WindowFeed([stream], length, model.tokenizer.start_id, batch_size=1, seed=0)

    def documents() -> Iterator[list[int]]:
        for (window,) in feed.sample(stream.tokens):
            assert window.positions is not None
            for span in np.split(window.picks, np.flatnonzero(window.positions == 0)[1:]):
                yield [int(window.tokens[span[0]]), *window.targets[span].tolist()]

    return list(documents()), stream.bytes_per_token * stream.tokens
