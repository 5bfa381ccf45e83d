"""Text for perplexity: every token once, in windows that do not overlap or span documents."""

import numpy as np

from llm.data.feeds import WindowFeed
from llm.data.paths import find_files
from llm.data.readers import Reading, TextSettings, read_documents
from llm.data.shards import Shards
from llm.errors import require
from llm.model.stored import Model


def read_windows(
    settings: TextSettings, model: Model, length: int | None, reading: Reading
) -> tuple[list[list[int]], float]:
    """Each starts with the token before its own. Also gives the bytes of text for a token."""
    context, tokenizer = model.config.context, model.tokenizer
    length = min(context, 4096) if length is None else length
    require(0 < length <= context, f"--seq-len must be from 1 to the model's context of {context}")
    if len(settings.data) == 1 and Shards.are_at(settings.data[0]):
        return _from_shards(Shards.open(settings.data[0]), model, length)
    files = find_files(settings.data)
    texts = [d.text for file in files for d in read_documents(file, settings.text_column, reading)]
    documents = [[tokenizer.start_id, *ids] for ids in tokenizer.encode_all(texts)]
    windows = [ids[i : i + length + 1] for ids in documents for i in range(0, len(ids) - 1, length)]
    require(windows, "--data holds no text to measure")
    return windows, sum(len(text.encode()) for text in texts) / sum(
        len(ids) - 1 for ids in documents
    )


def _from_shards(shards: Shards, model: Model, length: int) -> tuple[list[list[int]], float]:
    """The windows on which pretraining reports its validation loss."""
    shards.require_tokenizer(model.tokenizer, model.source)
    stream, windows = shards.stream("validation"), []
    require(stream.tokens, f"{shards.folder} has no validation split")
    for (window,) in WindowFeed([stream], length, model.tokenizer.start_id, 1, 0).sample(
        stream.tokens
    ):
        assert window.positions is not None
        for span in np.split(window.picks, np.flatnonzero(window.positions == 0)[1:]):
            windows.append([int(window.tokens[span[0]]), *window.targets[span].tolist()])
    return windows, stream.bytes_per_token
