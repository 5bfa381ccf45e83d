"""A glimpse of what a model writes while it is still sharded."""

import numpy as np

from llm.data.sequences import Sequence
from llm.train.journal import Row
from llm.train.learner import Learner

TOKENS, TEMPERATURE = 24, 0.8


def write_samples(learner: Learner, prompts: list[list[int]]) -> Row:
    """Every worker writes the same few tokens, with no cache, so that all stay in step."""
    if not prompts:
        return {}
    model, random = learner.model, np.random.default_rng(0)
    texts = [list(prompt) for prompt in prompts]
    for _ in range(min(TOKENS, model.config.context - max(map(len, prompts)))):
        examples = [(Sequence.scored(text),) for text in texts]
        logits = learner.read(examples, lambda outputs, _: outputs.logits())
        logits = logits[:, : model.tokenizer.size]
        choices = (logits / TEMPERATURE + random.gumbel(size=logits.shape)).argmax(1)
        for text, choice in zip(texts, choices.tolist(), strict=True):
            text.append(choice)

    def sample(prompt: list[int], written: list[int]) -> dict[str, str]:
        end = next((i for i, id in enumerate(written) if id in model.stop_ids), None)
        decode = model.tokenizer.decode
        return {"prompt": decode(prompt), "response": decode(written[:end])}

    return {"samples": [sample(p, text[len(p) :]) for p, text in zip(prompts, texts, strict=True)]}
