"""A law fitted to small models, against the loss of one that is over four times larger."""

from pathlib import Path
from typing import Any

from benchmarks.harness import measure, prepare_text, raygpt
from llm.model.config import preset
from llm.model.memory import count_parameters

VOCAB_SIZE, SIZES, TOKENS, LARGER = 1024, ["nano", "tiny", "3m"], ["100K", "200K", "400K"], "12m"


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    shards = prepare_text(data / "gutenberg", VOCAB_SIZE, scratch)
    fit = measure(
        raygpt("scaling", data=shards, sizes=SIZES, tokens=TOKENS, out=scratch / "sweep")
    ).result
    settings = {"data": shards, "model": LARGER, "tokens": TOKENS[-1], "seq_len": 256}
    real = measure(raygpt("pretrain", **settings, out=scratch / LARGER)).result
    law = {name: fit[name]["value"] for name in ("E", "A", "B", "alpha", "beta")}
    size = count_parameters(preset(LARGER, VOCAB_SIZE))
    predicted = (
        law["E"] + law["A"] / size ** law["alpha"] + law["B"] / real["tokens"] ** law["beta"]
    )
    return {
        "runs": fit["runs"],
        "law": law,
        "times_larger": size / max(run[0] for run in fit["runs"]),
        "predicted": predicted,
        "loss": real["val_loss"],
        "error": predicted / real["val_loss"] - 1,
    }
