import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from llm.evals.evaluate import EvalSettings, evaluate


@torch.no_grad()
def test_every_token_is_scored_once_as_transformers_scores_it(model_folder, tokenizer, tmp_path):
    text = "A class is a kind of object. Thé end.\n" * 9
    (tmp_path / "a.txt").write_text(text)
    result = evaluate(
        EvalSettings(model=model_folder, data=[str(tmp_path)], seq_len=50, precision="fp32")
    )

    ids, theirs = (
        [tokenizer.eos_id, *tokenizer.encode(text)],
        AutoModelForCausalLM.from_pretrained(model_folder),
    )
    windows = [torch.tensor([ids[start : start + 51]]) for start in range(0, len(ids) - 1, 50)]
    nats = sum(
        theirs(window, labels=window).loss.item() * (window.numel() - 1) for window in windows
    )
    assert result["perplexity"] == pytest.approx(math.exp(nats / (len(ids) - 1)), rel=1e-4)
    assert result["bits_per_byte"] == pytest.approx(
        nats / math.log(2) / len(text.encode()), rel=1e-4
    )
    assert result["examples"] == len(windows) > 2
