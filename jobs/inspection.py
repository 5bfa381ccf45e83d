"""`raygpt inspect`: records as the learner sees them."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from rich.text import Text

from llm.console import output
from llm.data.examples import Prompt
from llm.data.layouts import Fields, conversation_of, is_preference, standardise
from llm.data.paths import find_files
from llm.data.readers import read_records
from llm.data.records import RecordSettings, encode_records, field_names
from llm.data.sequences import Example, Sequence
from llm.errors import UserError, require
from llm.model.stored import Model
from llm.rl.settings import RLSettings
from llm.runs import Result
from llm.tokenizer import Tokenizer
from llm.train.finetune import with_some_template

Stage = Literal["sft", "reward", "dpo", "ppo", "grpo"]


@dataclass(frozen=True, kw_only=True)
class InspectSettings(RecordSettings):
    stage: Stage | None = None
    """Whose view to show. Default: dpo for preferences, sft for answers, ppo for bare prompts."""
    seq_len: int | None = None
    """The longest sequence, in tokens. Default: the model's context."""
    max_tokens: int = RLSettings.max_tokens
    """For ppo and grpo: what a prompt must leave for its response."""
    show: int | None = None
    """How many records to show. Default: 3, or with --json, all."""


def inspect(settings: InspectSettings) -> Result:
    """Show what is learned from, and count what is dropped."""
    require((settings.show or 0) >= 0, "--show cannot be negative")
    files, model = find_files(settings.data), Model.open(settings.model, settings.chat_template)
    first = next(
        (record for file in files for record in read_records(file, settings.reading())), None
    )
    if first is None:
        raise UserError("--data holds no records")
    stage: Stage = "sft"
    with first.blamed() as fields:
        stage = settings.stage or _likely_stage(standardise(fields, field_names(settings.columns)))
    tokenizer = (with_some_template(model) if stage == "sft" else model).tokenizer
    answer = settings.max_tokens * (stage in ("ppo", "grpo"))
    encoder = settings.encoder(tokenizer, (settings.seq_len or model.config.context) - answer, None)
    encoders: dict[str, Any] = {
        "sft": encoder.conversation,
        "reward": encoder.ranking,
        "dpo": encoder.preference,
    }
    dropped: Counter[str] = Counter()
    encode: Callable[[Fields], Example | Prompt] = encoders.get(stage, encoder.prompt)
    kept = encode_records(files, encode, field_names(settings.columns), settings.reading(), dropped)

    records: list[dict[str, Any]] = [
        {"origin": encoded.origin, "example": index} | view
        for index, encoded in enumerate(kept)
        for view in _views(encoded.example, scored=stage == "reward")
    ]
    count = len(kept) if output.quiet else 3
    shown = [
        r for r in records if r["example"] < (count if settings.show is None else settings.show)
    ]
    for record in [] if output.quiet else shown:
        output.rule(
            Text(record["origin"] + (f", rank {record['rank']:g}" if "rank" in record else ""))
        )
        output.print(_paint(record, tokenizer))
    lengths = [len(record["token_ids"]) for record in records]
    learned = sum(np.count_nonzero(record["weights"]) for record in records)
    output.print(
        f"\nFor {stage}: {len(kept):,} examples and {sum(lengths):,} tokens, "
        f"of which {learned:,} are «learned». "
        f"The median sequence has {np.median(lengths):.0f}, and the longest {max(lengths)}."
    )
    return {"stage": stage, "examples": len(kept), "dropped": dict(dropped), "records": shown}


def _likely_stage(fields: Fields) -> Stage:
    if is_preference(fields):
        return "dpo"
    try:
        return (
            "sft"
            if any(m["role"] == "assistant" for m in conversation_of(fields)[0].messages)
            else "ppo"
        )
    except UserError:
        return "ppo"


def _views(example: Example | Prompt, scored: bool) -> list[dict[str, Any]]:
    if isinstance(example, Prompt):
        return [{"token_ids": example.ids, "weights": [0.0] * len(example.ids)}]
    return [_view(sequence, scored) for sequence in example]


def _view(sequence: Sequence, scored: bool) -> dict[str, Any]:
    """A weight belongs to the token that is predicted, or at which a score is read."""
    ids = sequence.tokens.tolist() + ([] if scored else [int(sequence.targets[-1])])
    weights = np.zeros(len(ids))
    weights[sequence.picks + (not scored)] = sequence.notes.get("weight", 1)
    rank = {"rank": float(sequence.notes["rank"][0])} if "rank" in sequence.notes else {}
    return {"token_ids": ids, "weights": weights.tolist()} | rank


def _paint(record: dict[str, Any], tokenizer: Tokenizer) -> Text:
    painted, pairs = Text(), zip(record["token_ids"], record["weights"], strict=True)
    for weight, run in itertools.groupby(pairs, lambda pair: pair[1]):
        text = tokenizer.decode([id for id, _ in run], keep_special=True).replace("\x1b", "\\x1b")
        painted.append(f"«{text}»" if weight else text, "bold green" if weight else "dim")
    return painted
