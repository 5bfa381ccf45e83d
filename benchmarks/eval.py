"""`raygpt eval` against lm-evaluation-harness: its speed, its verdicts, and published scores."""

import json
import random
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import (
    Measured,
    measure,
    peer,
    race,
    raygpt,
    read_lines,
    server,
    write_records,
)
from llm.evals.tasks import Question, with_shots

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
FILES = {
    "arc": "eval_arc_easy/arc_easy.jsonl",
    "hellaswag": "eval_hellaswag/hellaswag_val_1000.jsonl",
    "piqa": "eval_piqa/valid.jsonl",
    "lambada": "eval_lambada/lambada_test.jsonl",
}
PUBLISHED = {"lambada": 0.3256, "arc": 0.4381, "piqa": 0.6289, "wikitext": 29.94}
PEER_BATCH = {"arc": 4, "hellaswag": 16}  # The best that `batches` found.
TIMED, COMPARED = 500, 60
Files = dict[str, str]  # By split.


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    cases = {task: partial(_race, task) for task in PEER_BATCH}
    cases |= {"published": partial(_published), "verdicts": partial(_verdicts)}
    extra = {"batches": partial(_batches)}
    results = {name: (cases | extra)[name](data, scratch) for name in only or cases}
    return results | {"ratio": results.get("arc", {}).get("ratio")}


def _race(task: str, data: Path, scratch: Path) -> dict[str, Any]:
    files = _sample(task, data, scratch, TIMED, shots=task == "arc")
    ours, theirs, times = race(
        lambda: _ours(SMOL, task, files, "bf16"),
        lambda: _peer({"pretrained": SMOL, "dtype": "bfloat16"}, {task: files}, PEER_BATCH[task]),
    )
    return times | {"accuracy": [ours.result["accuracy"], statistics.mean(theirs.result[task])]}


def _batches(data: Path, scratch: Path) -> dict[str, Any]:
    """The peer's seconds for a short run at each batch size, without its imports."""
    found = {}
    for task, count, sizes in (("arc", 16, (1, 4, 16)), ("hellaswag", 64, (4, 16, 64))):
        tasks = {task: _sample(task, data, scratch, count, shots=task == "arc")}
        model = {"pretrained": SMOL, "dtype": "bfloat16"}
        found[task] = {size: _peer(model, tasks, size).result["seconds"] for size in sizes}
    return found


def _published(data: Path, scratch: Path) -> dict[str, Any]:
    scores = {
        task: measure(raygpt("eval", model=GPT2, task=task, data=data / FILES[task])).result
        for task in ("lambada", "arc", "piqa")
    }
    lines = (data / "wikitext2_raw/wiki.test.raw").read_text().splitlines(keepends=True)
    (text := scratch / "wiki.txt").write_text(
        "\n\n".join(line * bool(line.strip()) for line in lines)
    )
    scores["wikitext"] = measure(raygpt("eval", model=GPT2, data=text)).result
    return {task: found | {"published": PUBLISHED[task]} for task, found in scores.items()}


def _verdicts(data: Path, scratch: Path) -> dict[str, Any]:
    """In fp32: the peer on `transformers`, and the peer on our endpoint, against our own."""
    tasks = {task: _sample(task, data, scratch, COMPARED, shots=False) for task in FILES}
    ours = [
        v for task, files in tasks.items() for v in _ours(GPT2, task, files, "fp32").result["rows"]
    ]
    theirs = {"transformers": _peer({"pretrained": GPT2, "dtype": "float32"}, tasks, 8)}
    with server(lambda port: raygpt("serve", model=GPT2, precision="fp32", port=port)) as url:
        arguments = {"model": GPT2, "base_url": f"{url}/v1/completions"}
        theirs["endpoint"] = _peer(arguments, tasks, 32, "local-completions")
    same = {
        name: sum(
            map(bool.__eq__, ours, (v for task in tasks for v in found.result[task]), strict=True)
        )
        for name, found in theirs.items()
    }
    return {"examples": len(ours), "same": same}


def _sample(task: str, data: Path, scratch: Path, count: int, shots: bool) -> Files:
    records = read_lines(data / FILES[task])
    if task == "piqa":
        labels = (data / "eval_piqa/valid-labels.lst").read_text().split()
        records = [r | {"label": int(label)} for r, label in zip(records, labels, strict=True)]
    random.Random(0).shuffle(records)
    files = {"test": records[:count]}
    if shots:  # The peer takes the first five, so it is given ours, in our order.
        files["pool"] = records[-6:]
        numbered = [Question(str(number), [""]) for number in range(6)]
        order = with_shots([Question("", [""])], numbered, 5, seed=0)[0].context.split()
        files["shots"] = [files["pool"][int(number)] for number in order]
    return {n: str(write_records(scratch / f"{task}-{n}.jsonl", rows)) for n, rows in files.items()}


def _ours(model: str, task: str, files: Files, precision: str) -> Measured:
    (out := Path(files["test"]).with_name("rows.jsonl")).unlink(missing_ok=True)
    shots = {"shots": 5, "shot_data": files["pool"]} if "pool" in files else {}
    settings = {"model": model, "task": task, "data": files["test"], "precision": precision}
    measured = measure(raygpt("eval", **settings, **shots, out=out))
    measured.result["rows"] = [json.loads(line)["score"] for line in out.open()]
    return measured


def _peer(
    arguments: dict[str, str], tasks: dict[str, Files], batch: int, backend: str = "hf"
) -> Measured:
    job = {"backend": backend, "arguments": arguments, "tasks": tasks, "batch_size": batch}
    return measure(peer("scores.py", job, "lm-eval"))
