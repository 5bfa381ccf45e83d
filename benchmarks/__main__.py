"""python -m benchmarks NAME --data FOLDER [--json]"""

import argparse
import importlib
import json
import tempfile
from pathlib import Path

NAMES: tuple[str, ...] = ("pretrain", "throughput", "shakespeare", "kills", "serve", "int8")
NAMES += ("ppo", "finetune", "rewards", "preferences", "gpu")
NAMES += (
    "prepare",
    "loader",
    "eval",
    "memory",
    "sweep",
    "retrieval",
    "search",
    "commands",
    "routes",
)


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
