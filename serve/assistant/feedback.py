"""People's rankings, stored as records that `raygpt reward` and `raygpt dpo` read.

Each is a file of its own, written whole and named by its contents. So replicas need no lock, any
store will do, and a ranking that is sent twice counts once.
"""

import hashlib
import itertools
import json
from collections import defaultdict
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from llm.data.layouts import ranking_of
from llm.data.readers import read_records
from llm.errors import require
from llm.evals.statistics import share
from llm.messages import Conversation, Message
from llm.quoting import ground
from llm.storage import Location
from serve.assistant.tools import ToolRun

MOST_ANSWERS = 16
Pair = tuple[str, str]


class Answer(BaseModel):
    content: str
    rank: Annotated[int, Field(ge=0, le=1000)]  # Lower is better.
    version: Annotated[str, Field(max_length=256)]  # The answer's system_fingerprint.
    reasoning_content: str = ""
    finish_reason: Literal["stop", "length"] = "stop"
    tool_runs: list[ToolRun] = []

    @property
    def turns(self) -> list[Message]:
        calls = [turn for run in self.tool_runs for turn in run.turns()]
        reasoning = {"reasoning_content": self.reasoning_content} if self.reasoning_content else {}
        return [*calls, {"role": "assistant", "content": self.content, **reasoning}]


class RankingBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: Annotated[str, Field(max_length=256)] = ""  # It tells equal rankings apart.
    messages: list[Any]
    passages: list[str] | None = None  # The texts of the answers' sources, if any were sought.
    tool_choice: Literal["auto", "none"] = "auto"
    answers: Annotated[list[Answer], Field(min_length=2, max_length=MOST_ANSWERS, fail_fast=True)]


class Feedback:
    def __init__(self, folder: Location, tools: list[dict[str, Any]]) -> None:
        self._folder, self._tools = folder, tools
        self._outcomes: dict[Location, dict[Pair, float]] = {}  # A file never changes.

    def store(self, body: RankingBody) -> str:
        """The prompt is stored as the model saw it, or training would teach it to invent facts."""
        messages, answers = Conversation.parse(body.messages).messages, body.answers
        require(messages[-1]["role"] == "user", "messages must end with the user's question")
        is_plain = not any(answer.tool_runs or answer.reasoning_content for answer in answers)
        record = {
            "messages": messages if body.passages is None else ground(messages, body.passages),
            **({"tools": self._tools} if self._tools and body.tool_choice == "auto" else {}),
            "responses": [answer.content if is_plain else answer.turns for answer in answers],
            "ranks": [answer.rank for answer in answers],
            "versions": [answer.version for answer in answers],
            "finish_reasons": [answer.finish_reason for answer in answers],
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        ranking_of(record)  # What training would refuse is refused now.
        name = hashlib.sha256(body.model_dump_json().encode()).hexdigest()[:32]
        (self._folder / f"{name}.jsonl").write(json.dumps(record).encode() + b"\n")
        return name

    def summary(self) -> dict[str, Any]:
        """How often each version beat each other. A tie is half a win; a ranking, one draw."""
        files = [file for file in self._folder.files() if file.name.endswith(".jsonl")]
        by_pair = defaultdict[Pair, list[float]](list)
        for file in files:
            if file not in self._outcomes:
                self._outcomes[file] = _outcomes(file)
            for pair, outcome in self._outcomes[file].items():
                by_pair[pair].append(outcome)
        pairs = [
            {"version": a, "against": b, "rankings": len(found), **share("win_rate", found)}
            for (a, b), found in sorted(by_pair.items())
        ]
        return {"rankings": len(files), "pairs": pairs}


def _outcomes(file: Location) -> dict[Pair, float]:
    games = defaultdict[Pair, list[float]](list)
    for fields in (record.fields for record in read_records(file)):
        entries = sorted(zip(fields.get("versions", []), fields.get("ranks", []), strict=False))
        for (a, a_rank), (b, b_rank) in itertools.combinations(entries, 2):
            if a != b:
                games[a, b].append((np.sign(b_rank - a_rank) + 1) / 2)
    return {pair: float(np.mean(outcomes)) for pair, outcomes in games.items()}
