"""A new objective and a new reward, with no change to raygpt.

python examples/extend.py MODEL talks.jsonl OUT
"""

import sys

from llm.data.examples import Encoder
from llm.data.packing import MicroBatch
from llm.model.stored import Model
from llm.rl.settings import GRPOSettings
from llm.rl.stages import grpo
from llm.train.finetune import FinetuneSettings, Task, finetune, with_some_template
from llm.train.forward import Outputs
from llm.train.objectives import Objective, Sums, count_picks


def focal(outputs: Outputs, batch: MicroBatch) -> Sums:
    """Cross-entropy, with less weight on the tokens that the model knows already."""
    log_probs = outputs.log_probs()  # [picks]
    weights = batch.notes["weight"] * (1 - log_probs.exp()) ** 2
    return {"loss": -(weights * log_probs).sum()}


def brevity(prompts: list[str], responses: list[str], **columns: object) -> list[float]:
    return [-len(response) / 100 for response in responses]


if __name__ == "__main__":  # Workers run this file too, to find the reward.
    base, data, out = sys.argv[1:]
    task = Task("focal", Encoder.conversation, Objective(focal, count_picks), measure="loss")
    tuning = FinetuneSettings(model=base, data=[data], steps=10, out=f"{out}/focal")
    print(finetune(tuning, with_some_template(Model.open(base)), task)["held_out"])

    rl = GRPOSettings(
        model=tuning.out,
        data=[data],
        reward=[f"{__file__}:brevity"],
        steps=5,
        max_tokens=32,
        out=f"{out}/grpo",
    )
    print(grpo(rl)["held_out"])
