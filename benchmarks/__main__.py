"""python -m benchmarks NAME --data FOLDER [--json]"""

import argparse
import importlib
import json
import tempfile
from pathlib import Path

NAMES = [
    *("prepare", "loader", "pretrain", "throughput", "shakespeare", "kills", "memory", "sweep"),
    *("finetune", "ppo", "rewards", "preferences", "eval", "serve", "int8", "retrieval", "search"),
    *("commands", "routes", "gpu", "gpu_commands"),
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="See docs/benchmarks.md.")
    parser.add_argument("name", choices=NAMES)
    parser.add_argument(
        "--data",
        type=Path,
        default=Path("data"),
        help="the data sets, as docs/benchmarks.md lays them out",
    )
    parser.add_argument("--only", nargs="+", action="extend", help="some of the benchmark's cases")
    parser.add_argument(
        "--tiny", dest="only", action="append_const", const="tiny", help="for gpu: try it on a CPU"
    )
    parser.add_argument("--json", action="store_true", help="print the result on one line")
    arguments = parser.parse_args()
    benchmark = importlib.import_module(f"benchmarks.{arguments.name}")
    with tempfile.TemporaryDirectory(prefix="raygpt-") as scratch:
        result = benchmark.run(arguments.data.resolve(), Path(scratch), arguments.only)
    print(json.dumps(result, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
