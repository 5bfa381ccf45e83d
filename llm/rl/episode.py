"""One prompt and the response that the policy sampled."""

from dataclasses import dataclass

from llm.data.examples import Prompt
from llm.data.sequences import Sequence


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
