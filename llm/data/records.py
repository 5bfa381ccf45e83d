"""Users' files of records as a training set and a held-out set."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from llm.console import say
from llm.data.examples import Dropped, Encoder
from llm.data.layouts import (
    KNOWN_FIELDS,
    Fields,
    prompt_of,
    standardise,
)
from llm.data.readers import STRICT, Reading, ReadingSettings, read_records
from llm.data.split import lot
from llm.errors import require
from llm.storage import Location
from llm.tokenizer import Tokenizer

HELD_OUT_SHARE, HELD_OUT_MOST = 0.05, 1000


@dataclass(frozen=True, kw_only=True)
class RecordSettings(ReadingSettings):
    data: list[str]
    """Files of records, or folders of them."""
    model: str
    """A stage's --out, a checkpoint, a Hugging Face folder or a hub name."""
    columns: list[str] | None = None
    """Other names for fields, such as prompt=query chosen=good."""
    system: str | None = None
    """A developer message for the records that have none."""
    chat_template: str | None = None
    """A Jinja file, or "default" for ours, in place of the model's."""
    chat_template_kwargs: str | None = None
    """Variables for the template, as JSON: '{"enable_thinking": false}'."""

    def encoder(self, tokenizer: Tokenizer, limit: int, today: datetime | None) -> Encoder:
        try:
            options = json.loads(self.chat_template_kwargs or "{}")
        except ValueError:
            options = None
        require(isinstance(options, dict), "--chat-template-kwargs must be a JSON object")
        return Encoder(tokenizer, limit, today, self.system, options)


def field_names(columns: list[str] | None) -> dict[str, str]:
    """What --columns calls each of our fields."""
    pairs = dict(column.partition("=")[::2] for column in columns or [])
    for ours, theirs in pairs.items():
        known = ", ".join(sorted(KNOWN_FIELDS))
        require(ours in KNOWN_FIELDS and theirs, f"--columns {ours}: give NAME=FIELD, for {known}")
    return pairs


@dataclass(frozen=True)
class Dataset[T]:
    train: list[T]
    held_out: list[T]
    dropped: dict[str, int]


def load_dataset[T](
    files: dict[Location, int],
    eval_files: dict[Location, int],
    encode: Callable[[Fields], T],
    columns: dict[str, str] | None = None,
    reading: Reading = STRICT,
) -> Dataset[T]:
    """Without `eval_files`, some prompts are held out, with all the records that share them."""
    dropped: Counter[str] = Counter()
    drawn = encode_records(files, encode, columns or {}, reading, dropped)
    if eval_files:
        held_out = encode_records(eval_files, encode, columns or {}, reading, dropped)
        return Dataset([e.example for e in drawn], [e.example for e in held_out], dict(dropped))
    lots = sorted({encoded.lot for encoded in drawn})
    first_kept = lots[min(round(len(lots) * HELD_OUT_SHARE), HELD_OUT_MOST)]
    train = [encoded.example for encoded in drawn if encoded.lot >= first_kept]
    return Dataset(train, [e.example for e in drawn if e.lot < first_kept], dict(dropped))


class Encoded[T](NamedTuple):
    example: T
    origin: str
    lot: float  # Drawn by its opening question.


def encode_records[T](
    files: dict[Location, int],
    encode: Callable[[Fields], T],
    columns: dict[str, str],
    reading: Reading,
    dropped: Counter[str],
) -> list[Encoded[T]]:
    kept, drops, firsts = [], Counter[str](), dict[str, str]()
    for record in (record for file in files for record in read_records(file, reading)):
        with record.blamed() as given:
            fields = standardise(given, columns)
            try:
                example = encode(fields)
            except Dropped as loss:
                example, drops[str(loss)] = loss.rest, drops[str(loss)] + 1
                firsts.setdefault(str(loss), record.origin.rpartition("/")[2])
            if example is not None:
                kept.append(Encoded(example, record.origin, lot(_opening(fields))))
    if reading.skipped:
        drops["broken"], firsts["broken"] = len(reading.skipped), reading.skipped[0]
        reading.skipped.clear()
    reasons = "".join(
        f"; dropped {n:,}: {why} (first at {firsts[why]})" for why, n in drops.items()
    )
    names = ", ".join(file.name for file in list(files)[:3]) + ", ..." * (len(files) > 3)
    require(kept, f"{names}: no record can be used{reasons}")
    say(f"{names}: {len(kept):,} records{reasons}")
    dropped.update(drops)
    return kept


def _opening(fields: Fields) -> str:
    messages = prompt_of(fields).messages
    return json.dumps(next((m["content"] for m in messages if m["role"] == "user"), ""))
