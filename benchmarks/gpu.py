"""The GPU path: checked against the plain one, and then timed. It needs no Ray, and no network."""

import gc
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

from llm.model.device import tune_host


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    """Each result is printed as it comes, and one that fails does not stop the rest."""
    tiny = "tiny" in (only or [])
    if not torch.cuda.is_available():
        if not tiny:
            raise SystemExit("there is no GPU: --tiny runs the same code on a CPU")
        os.environ["TRITON_INTERPRET"] = "1"  # Before any kernel is defined.
    from benchmarks import gpu_checks, gpu_speeds

    tune_host(1)  # As a GPU worker is.
    cases = gpu_checks.cases(scratch, tiny) | gpu_speeds.cases(tiny)
    results, wanted = {}, [name for name in only or [] if name != "tiny"]
    for name, case in cases.items():
        if not wanted or any(word in name for word in wanted):
            try:
                results[name] = case()
            except Exception as error:
                traceback.print_exc()
                results[name] = {"failed": repr(error)}
            print(name, json.dumps(results[name]), file=sys.stderr, flush=True)
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    if failed := [name for name, result in results.items() if "failed" in result]:
        raise SystemExit(f"failed: {', '.join(failed)}")
    return results | {
        "ratio": min((r["ratio"] for r in results.values() if "ratio" in r), default=None)
    }
