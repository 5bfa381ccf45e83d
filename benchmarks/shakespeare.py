"""nanoGPT's published CPU run: Tiny Shakespeare by character, in 2,000 steps of 12 x 64."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.harness import measure, raygpt
from llm.data.bpe import SMALLEST_VOCABULARY
from llm.model.config import preset
from llm.model.stored import Model
from llm.storage import Location
from llm.tokenizer import Tokenizer
from llm.train.pretrain import MUON_LR

PUBLISHED_LOSS = 1.88
MLP_WIDTH = 336  # No more parameters than nanoGPT's blocks have.


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    """With no merges a token is a byte, and the text is ASCII. The last tenth is held out."""
    source, tokenizer = next((data / "tinyshakespeare").glob("*.txt")), scratch / "tokenizer"
    measure(raygpt("tokenizer", data=source, vocab_size=SMALLEST_VOCABULARY, out=tokenizer))
    text = source.read_text()
    cut = len(text) * 9 // 10
    for name, part in {"train": text[:cut], "held-out": text[cut:]}.items():
        (file := scratch / f"{name}.txt").write_text(part)
        measure(
            raygpt(
                "prepare",
                data=file,
                tokenizer=tokenizer,
                validation=0,
                clean="none",
                out=scratch / name,
            )
        )
    config = replace(preset("tiny", SMALLEST_VOCABULARY), context=64, mlp_width=MLP_WIDTH)
    Model.new(config, Tokenizer.open(str(tokenizer)), seed=0).save(Location.of(scratch / "start"))

    recipe = {"optimizer": "muon", "lr": MUON_LR, "steps": 2000, "batch_size": 12}
    trained = measure(
        raygpt(
            "pretrain",
            data=scratch / "train",
            model=scratch / "start",
            **recipe,
            out=scratch / "run",
        )
    )
    loss = measure(raygpt("eval", model=scratch / "run", data=scratch / "held-out.txt")).result[
        "loss"
    ]
    return {"loss": loss, "seconds": trained.seconds, "ratio": PUBLISHED_LOSS / loss}
