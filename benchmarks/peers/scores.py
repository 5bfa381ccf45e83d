"""lm-evaluation-harness, with its own tasks on local files. Takes one JSON argument."""

import json
import sys
import time
from pathlib import Path

import lm_eval
import lm_eval.models.huggingface
from lm_eval.tasks.hellaswag.utils import process_docs

job = json.loads(sys.argv[1])
# As in its tasks' YAML files, but for the names of ARC's fields in MosaicML's layout.
WORDING = {
    "arc": ("{{query}}\nAnswer:", "gold", "choices"),
    "hellaswag": ("{{query}}", "{{label}}", "choices"),
    "piqa": ("Question: {{goal}}\nAnswer:", "label", "{{[sol1, sol2]}}"),
    "lambada": ("{{text.split(' ')[:-1]|join(' ')}}", "{{' '+text.split(' ')[-1]}}", None),
}


def task(name, files):
    text, target, choice = WORDING[name]
    return {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(Path(files["test"]).parent)},
        "test_split": "test",
        "output_type": "multiple_choice" if choice else "loglikelihood",
        "process_docs": process_docs if name == "hellaswag" else None,
        "doc_to_text": text,
        "doc_to_target": target,
        "doc_to_choice": choice,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        "num_fewshot": 5 * ("shots" in files),
        **(
            {"fewshot_split": "shots", "fewshot_config": {"sampler": "first_n"}}
            if "shots" in files
            else {}
        ),
    }


began = time.perf_counter()
results = lm_eval.simple_evaluate(
    job["backend"],
    job["arguments"],
    [task(*pair) for pair in job["tasks"].items()],
    batch_size=job["batch_size"],
    device="cpu",
    bootstrap_iters=0,
    task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
)
rows = {n: sorted(found, key=lambda row: row["doc_id"]) for n, found in results["samples"].items()}
verdicts = {name: [bool(row["acc"]) for row in found] for name, found in rows.items()}
print(json.dumps(verdicts | {"seconds": time.perf_counter() - began}))
