"""The starting model's log-probabilities, computed once for a run and kept beside it."""

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from llm.console import say
from llm.data.packing import stretches
from llm.data.sequences import Example, annotate
from llm.model.stored import Model
from llm.storage import Location
from llm.train.checkpoint import list_checkpoints
from llm.train.forward import Frozen
from llm.train.plan import Plan
from llm.workers import map_on_workers


def with_reference(
    examples: list[Example], model: Model, plan: Plan, out: Location
) -> list[Example]:
    def measure(index: int, count: int) -> NDArray[np.float32]:
        share = stretches(examples, count)[index]
        return Frozen(model, plan.hardware.dtype).measure(share, plan.micro_batch_tokens)

    file = out / "reference.safetensors"
    # Until a run has a checkpoint, its folder can be used again with other data.
    if not (file.is_file() and list_checkpoints(out)):
        say(f"measuring the reference on {len(examples):,} examples")
        measured = np.concatenate(map_on_workers(plan.workers, measure))
        file.write(safetensors.numpy.save({"log_probs": measured}))
    return annotate(examples, reference=safetensors.numpy.load(file.read())["log_probs"])
