"""Our GPT-2 124M in a bare loop, as a process of its own. Takes one JSON argument."""

import json
import sys

from benchmarks.bare import BareLearner, random_model, random_windows, seconds
from llm.cluster import cores
from llm.model.config import preset
from llm.model.device import choose_dtype, local_device, tune_host
from llm.train.objectives import NEXT_TOKEN


def main() -> None:
    job, config = json.loads(sys.argv[1]), preset("gpt2-124m", 50_257)
    tune_host(cores())
    learner = BareLearner(random_model(config), choose_dtype("auto", local_device()), compiled=True)
    examples, tokens = random_windows(config, job["rows"], 1024), job["rows"] * 1024
    times = [seconds(lambda: learner.step(examples, NEXT_TOKEN, 1024)) for _ in range(job["steps"])]
    print(json.dumps({"speeds": [tokens / each for each in times]}))


if __name__ == "__main__":
    main()
