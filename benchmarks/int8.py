"""What int8 costs in perplexity on WikiText-2, through the kernels that serve."""

from pathlib import Path
from typing import Any

from benchmarks.harness import measure, raygpt

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
CHARACTERS = 130_000  # A tenth of the test set. Both sides see the same tokens.


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    text = scratch / "text.txt"
    text.write_text((data / "wikitext2_raw" / "wiki.test.raw").read_text()[:CHARACTERS])
    results = {}
    for model in only or MODELS:
        exact, rounded = (
            measure(raygpt("eval", model=model, data=text, seq_len=1024, precision=p)).result
            for p in ("fp32", "int8")
        )
        results[model] = {
            "tokens": exact["tokens"],
            "fp32": exact["perplexity"],
            "int8": rounded["perplexity"],
            "rise": rounded["perplexity"] / exact["perplexity"] - 1,
        }
    return results
