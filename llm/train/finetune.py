"""`raygpt sft` and `raygpt reward`: the learner on conversations, and on preferences."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from llm.data.examples import Encoder, load_dataset
from llm.data.feeds import ExampleFeed
from llm.data.layouts import Fields
from llm.data.readers import find_files
from llm.data.sequences import Example, count_tokens
from llm.model.config import GPTConfig
from llm.model.memory import count_parameters, flops_per_token
from llm.model.stored import Model
from llm.runs import Result, Run, improvement, started_on
from llm.storage import fingerprint
from llm.train.journal import require_wandb
from llm.train.launch import train
from llm.train.loop import Job
from llm.train.objectives import NEXT_TOKEN, PREFERENCE, Objective
from llm.train.plan import Workload, make_plan
from llm.train.pretrain import rates_for
from llm.train.settings import FREE, Training
from llm.workers import request_workers


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(Training):
    data: list[str]
    """Files of records, or folders of them."""
    model: str
    """A stage's --out, a checkpoint, a Hugging Face folder or a hub name."""
    chat_template: str | None = None
    """A Jinja file, or "default" for ours, in place of the model's."""
    batch_size: int | None = 16
    """Examples a step, over all workers."""


@dataclass(frozen=True)
class Task:
    """What sets one kind of fine-tuning apart."""

    name: str
    encode: Callable[[Encoder, Fields], Example]
    objective: Objective
    measure: str  # The held-out metric that says whether it worked.
    lr_share: float = 1.0  # Of `finetuning_lr`.
    finish: Callable[[Model, dict[str, Any]], Model] = lambda model, held_out: model


def sft(settings: FinetuneSettings) -> Result:
    """Teach a model the assistant's turns of conversations."""
    model = Model.open(settings.model, settings.chat_template).as_writer()
    if model.tokenizer.chat_template is None:
        model = model.with_template("default")
    return finetune(settings, model, Task("sft", Encoder.conversation, NEXT_TOKEN, "loss"))


def train_reward(settings: FinetuneSettings) -> Result:
    """Train a reward model on preferences between responses."""

    def centre(model: Model, held_out: dict[str, Any]) -> Model:
        offset = model.config.score_offset - held_out.get("score", 0.0)
        return replace(model, config=replace(model.config, score_offset=offset))

    model = Model.open(settings.model, settings.chat_template).as_scorer()
    return finetune(
        settings, model, Task("reward", Encoder.ranking, PREFERENCE, "accuracy", 0.5, centre)
    )


def finetuning_lr(config: GPTConfig, optimizer: str) -> float:
    """For AdamW, about 1e-3 at 1M parameters, 1e-4 at 100M, and 1e-5 at 8B."""
    return 2e-3 if optimizer == "muon" else float(f"{count_parameters(config) ** -0.5:.1e}")


def finetune(settings: FinetuneSettings, model: Model, task: Task) -> Result:
    require_wandb(settings.wandb)
    workers = request_workers(settings.workers)
    files, eval_files = find_files(settings.data), find_files(settings.eval_data or [])
    limit = settings.length_for(model.config.context)
    encoder = Encoder(model.tokenizer, limit, started_on(settings.out))
    data = load_dataset(files, eval_files, lambda fields: task.encode(encoder, fields))

    sizes = [count_tokens(example) for example in data.train]
    mean_size = sum(sizes) / len(sizes)
    lr = settings.lr or task.lr_share * finetuning_lr(model.config, settings.optimizer)
    settings = replace(settings, seq_len=limit, lr=lr).sized(len(sizes), mean_size)
    settings = settings.evaluating(len(data.held_out))

    everything = data.train + data.held_out
    longest = max(len(sequence.tokens) for example in everything for sequence in example)
    tokens = settings.total_steps * settings.step_examples * mean_size
    work = Workload(longest, max(map(count_tokens, everything)), tokens, ragged=True)
    inputs = {
        "data": fingerprint(files),
        "eval_data": fingerprint(eval_files),
        "model": model.fingerprint,
    }
    run = Run.open(task.name, settings, inputs, FREE, model.files_to_share)
    if run.result:
        return run.result

    plan = make_plan(settings, model.config, work, workers)
    run.record("plan", plan.choices)
    prompts = [sequence.tokens[: sequence.picks[0] + 1].tolist() for sequence, *_ in data.held_out]
    job = Job(
        settings,
        run.out,
        model,
        plan,
        rates_for(settings, model.config),
        task.objective,
        ExampleFeed(data.train, settings.step_examples, settings.seed),
        data.held_out,
        flops_per_token(model.config, round(mean_size)),
        sample_prompts=[] if model.config.scores else sorted(prompts, key=len)[:2],
    )
    trained, state = train(task.name, job)
    before, after = state["before"], state["after"]
    task.finish(trained, after).save(run.out / "model")
    return run.finish(
        {"steps": settings.steps, "examples": len(sizes), "dropped": data.dropped}
        | {f"val_{name}": value for name, value in after.items()}
        | improvement(task.measure, before.get(task.measure), after.get(task.measure))
    )
