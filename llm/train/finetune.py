"""`raygpt sft`, `reward` and `dpo`: the learner on conversations, and on preferences."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from llm.console import say
from llm.data.examples import Encoder
from llm.data.feeds import ExampleFeed
from llm.data.layouts import Fields
from llm.data.paths import find_files
from llm.data.records import Dataset, RecordSettings, field_names, load_dataset
from llm.data.sequences import Example, count_tokens
from llm.errors import require
from llm.model.config import GPTConfig
from llm.model.memory import count_parameters, flops_per_token
from llm.model.stored import Model
from llm.runs import Result, Run, started_on
from llm.sharing import kept
from llm.storage import Location, fingerprint
from llm.train.checkpoint import outcome
from llm.train.journal import require_wandb
from llm.train.launch import train
from llm.train.loop import Job
from llm.train.objectives import NEXT_TOKEN, PREFERENCE, Objective, dpo_objective
from llm.train.plan import Workload, make_plan
from llm.train.reference import with_reference
from llm.train.settings import FREE, Training
from llm.workers import request_workers

LORA_LR_FACTOR = 10


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(Training, RecordSettings):
    batch_size: int | None = 16
    """Examples a step, over all workers."""
    lora: int | None = None
    """Train only a LoRA adapter of this rank, and the control tokens. It is merged at the end."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("lora")
        require(not self.lora or self.optimizer == "adamw", "--lora needs --optimizer adamw")

    def load[T](self, encode: Callable[[Fields], T]) -> tuple[Dataset[T], dict[str, str]]:
        """The examples, and the fingerprints of their files."""
        files, eval_files = find_files(self.data), find_files(self.eval_data or [])
        data = load_dataset(files, eval_files, encode, field_names(self.columns), self.reading())
        return data, {"data": fingerprint(files), "eval_data": fingerprint(eval_files)}

    def adapt(self, model: Model) -> Model:
        """With LoRA, a checkpoint needs the base model, so that must outlast a job's own files."""
        if self.lora:
            model = replace(model, source=kept(model.source, Location.of(self.out) / "base"))
        return model.with_adapter(self.lora, self.seed)

    def usual_lr(self, config: GPTConfig) -> float:
        """For AdamW, about 1e-3 at 1M parameters, 1e-4 at 100M, and 1e-5 at 8B."""
        rate = count_parameters(config) ** -0.5 * (LORA_LR_FACTOR if self.lora else 1)
        return 2e-3 if self.optimizer == "muon" else float(f"{rate:.1e}")


@dataclass(frozen=True, kw_only=True)
class DPOSettings(FinetuneSettings):
    beta: float = 0.1
    """How firmly the model is held to --model."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("beta")


@dataclass(frozen=True)
class Task:
    """What sets one kind of fine-tuning apart."""

    name: str
    encode: Callable[[Encoder, Fields], Example]
    objective: Objective
    measure: str  # The held-out metric that says whether it worked.
    lr_share: float = 1.0  # Of the usual rate.
    needs_reference: bool = False  # Each pick is noted with the starting model's log-probability.
    finish: Callable[[Model, dict[str, Any]], Model] = lambda model, held_out: model


def sft(settings: FinetuneSettings) -> Result:
    """Teach a model the assistant's turns of conversations."""
    model = with_some_template(Model.open(settings.model, settings.chat_template).as_writer())
    return finetune(settings, model, Task("sft", Encoder.conversation, NEXT_TOKEN, "loss"))


def train_reward(settings: FinetuneSettings) -> Result:
    """Train a reward model on preferences between responses."""

    def centre(model: Model, held_out: dict[str, Any]) -> Model:
        offset = model.config.score_offset - held_out.get("score", 0.0)
        return replace(model, config=replace(model.config, score_offset=offset))

    model = Model.open(settings.model, settings.chat_template).as_scorer()
    task = Task("reward", Encoder.ranking, PREFERENCE, "accuracy", 0.5, finish=centre)
    return finetune(settings, model, task)


def dpo(settings: DPOSettings) -> Result:
    """Teach a model preferences directly, with no reward model."""
    model, objective = (
        Model.open(settings.model, settings.chat_template),
        dpo_objective(settings.beta),
    )
    task = Task("dpo", Encoder.preference, objective, "accuracy", 0.1, needs_reference=True)
    return finetune(settings, model.as_writer(), task)


def with_some_template(model: Model) -> Model:
    return model.with_template("default") if model.tokenizer.chat_template is None else model


def finetune(settings: FinetuneSettings, model: Model, task: Task) -> Result:
    require_wandb(settings.wandb)
    workers = request_workers(settings.workers)
    limit = settings.length_for(model.config.context)
    encoder = settings.encoder(model.tokenizer, limit, started_on(settings.out))
    data, inputs = settings.load(partial(task.encode, encoder))

    sizes = [count_tokens(example) for example in data.train]
    mean_size = sum(sizes) / len(sizes)
    lr = settings.lr or task.lr_share * settings.usual_lr(model.config)
    settings = replace(settings, seq_len=limit, lr=lr).sized(len(sizes), mean_size)
    settings = settings.evaluating(len(data.held_out))

    everything = data.train + data.held_out
    longest = max(len(sequence.tokens) for example in everything for sequence in example)
    tokens = settings.total_steps * settings.step_examples * mean_size
    work = Workload(longest, max(map(count_tokens, everything)), tokens, ragged=True)
    inputs["model"] = model.fingerprint
    run = Run.open(task.name, settings, inputs, FREE, model.files_to_share)
    if run.result:
        return run.result

    learning = settings.adapt(model)
    plan = make_plan(settings, learning.config, work, workers)
    run.record("plan", plan.choices)
    if task.needs_reference:
        everything = with_reference(everything, model, plan, run.out)
    prompts = [sequence.tokens[: sequence.picks[0] + 1].tolist() for sequence, *_ in data.held_out]
    job = Job(
        settings,
        run.out,
        learning,
        plan,
        settings.rates(model.config.width),
        task.objective,
        ExampleFeed(everything[: len(sizes)], settings.step_examples, settings.seed),
        everything[len(sizes) :],
        flops_per_token(model.config, round(mean_size)),
        sample_prompts=[] if model.config.scores else sorted(prompts, key=len)[:2],
        keeps_best=True,
    )
    trained, state = train(task.name, job)
    after = state["after"]
    task.finish(trained, after).save(run.out / "model")
    if "longer_wins" in after:
        right, longer = after["accuracy"], after["longer_wins"]
        say(
            f"{task.name}: right on {right:.1%} of held-out pairs; the longer one wins {longer:.1%}"
        )
    return run.finish(
        {"steps": settings.steps, "examples": len(sizes), "dropped": data.dropped}
        | outcome(run.out, state, task.measure)
    )
