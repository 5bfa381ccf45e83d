"""A prompt with the response that the policy sampled, and what the learners make of it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llm.data.examples import Prompt
from llm.data.sequences import Sequence
from llm.messages import Conversation


@dataclass(frozen=True)
class Episode:
    prompt: Prompt
    response: list[int]  # With the id that ended it, if one did.
    log_probs: list[float]  # As the engine sampled them.
    text: str
    finish: str  # "stop" or "length"

    @property
    def sequence(self) -> Sequence:
        return Sequence.continuing(self.prompt.ids, self.response)

    @property
    def conversation(self) -> Conversation:
        return self.prompt.conversation.then({"role": "assistant", "content": self.text})


Judge = Callable[[list[Episode]], list[float]]


@dataclass(frozen=True)
class Review:
    """For each token of some responses, end to end. What a run has no model for is empty."""

    log_probs: NDArray[np.float32]
    reference: NDArray[np.float32]  # Log-probabilities under the starting policy.
    values: NDArray[np.float32]
