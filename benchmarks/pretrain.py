"""Wall time to the validation loss at which one pass of `transformers.Trainer` ends."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import measure, peer, prepare_text, raygpt
from llm.data.shards import Shards
from llm.model.config import preset
from llm.model.memory import count_parameters

VOCAB_SIZE, LENGTH, PEER_BATCH = 4096, 256, 16


@dataclass(frozen=True)
class Case:
    preset: str
    tokens: str  # The length of our run. All else is at its default.
    peer_lr: float  # docs/benchmarks.md says how far each has been swept.
    peer_muon: bool = False


CASES = {
    "12m": Case("12m", "750K", 2e-3),
    "25m": Case("25m", "950K", 1e-3),
    "12m-muon": Case("12m", "750K", 4e-3, peer_muon=True),
}


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    """A case is NAME, or NAME@RATE to try the peer at another learning rate."""
    shards = prepare_text(data / "gutenberg", VOCAB_SIZE, scratch)
    for split in ("train", "validation"):
        stream = Shards.open(str(shards)).stream(split)
        np.save(scratch / split, stream.windows(np.zeros(1, np.int64), stream.tokens)[0, 1:])
    results = {name: _compare(name, shards, scratch) for name in only or ["12m", "25m"]}
    return results | {"ratio": min(result["ratio"] for result in results.values())}


def _compare(name: str, shards: Path, scratch: Path) -> dict[str, Any]:
    key, _, rate = name.partition("@")
    case = CASES[key]
    config = preset(case.preset, VOCAB_SIZE)
    job = {
        "config": {
            "vocab_size": VOCAB_SIZE,
            "hidden_size": config.width,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "intermediate_size": config.mlp_width,
            "tie_word_embeddings": True,
            "max_position_embeddings": LENGTH,
        },
        "batch_size": PEER_BATCH,
        "length": LENGTH,
        "lr": float(rate or case.peer_lr),
        "muon": case.peer_muon,
        **{split: str(scratch / f"{split}.npy") for split in ("train", "validation")},
    }
    settings = {"data": shards, "model": case.preset, "seq_len": LENGTH, "tokens": case.tokens}
    ours = measure(raygpt("pretrain", **settings, out=scratch / name))
    theirs = measure(peer("trainer.py", job))
    reached = ours.result["val_loss"] <= theirs.result["loss"]
    return {
        "ours": {
            "loss": ours.result["val_loss"],
            "tokens": ours.result["tokens"],
            "parameters": count_parameters(config),
            "seconds": ours.seconds,
        },
        "peer": theirs.result | {"lr": job["lr"], "seconds": theirs.seconds},
        "ratio": theirs.seconds / ours.seconds if reached else 0.0,
    }
