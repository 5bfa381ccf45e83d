"""`raygpt pretrain`: next-token prediction on shards."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from llm import cluster
from llm.console import say
from llm.data.feeds import WindowFeed
from llm.data.pipeline import start_bookkeeper
from llm.data.shards import Shards, TokenStream
from llm.errors import UserError, require
from llm.model.config import PRESETS, preset
from llm.model.memory import count_parameters, flops_per_token
from llm.model.stored import Model
from llm.runs import Result, Run, differences, stored_config
from llm.storage import Location
from llm.train.checkpoint import list_checkpoints, outcome
from llm.train.journal import require_wandb
from llm.train.launch import train
from llm.train.loop import Job
from llm.train.objectives import NEXT_TOKEN
from llm.train.plan import Workload, make_plan
from llm.train.settings import FREE, Training
from llm.workers import request_workers

MUON_LR = 0.012


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(Training):
    data: list[str]
    """The --out of `raygpt prepare`. Several are mixed."""
    data_weight: list[float] | None = None
    """Each --data's share of the batches. Default: its share of the tokens."""
    model: str
    """A model, or a preset: nano, tiny, 3m, 12m, 25m, 124m, 350m, 1b, 3b, 7b or gpt2-124m."""
    optimizer: Literal["adamw", "muon"] | None = None  # type: ignore[assignment]
    """Default: muon for a preset, and adamw for a trained model."""
    schedule: Literal["wsd", "cosine", "constant"] = "wsd"
    """After the warm-up, wsd holds the rate, and then lowers it linearly."""
    extend: str | None = None
    """A shorter wsd run with the same settings. This one goes on from before that one's decay."""

    def __post_init__(self) -> None:
        super().__post_init__()
        weights = self.data_weight or [1.0] * len(self.data)
        require(
            self.data and len(weights) == len(self.data), "give a --data-weight for each --data"
        )
        require(all(0 < weight < math.inf for weight in weights), "--data-weight must be above 0")


def pretrain(settings: PretrainSettings) -> Result:
    """Train a model to predict the next token of prepared shards."""
    require_wandb(settings.wandb)
    sets, others = (
        [*map(Shards.open, paths or [])] for paths in (settings.data, settings.eval_data)
    )
    model = _open_model(settings, sets[0])
    for shards in sets + others:
        shards.require_tokenizer(
            model.tokenizer, settings.model if model.files else settings.data[0]
        )
    streams = [shards.stream("train") for shards in sets]
    inputs = {
        "data": " ".join(shards.fingerprint for shards in sets),
        "eval_data": " ".join(shards.fingerprint for shards in others),
        "model": model.fingerprint if model.files else settings.model,
    }

    settings = _settle(settings, model, streams)
    length = settings.length_for(model.config.context)
    tokens = settings.total_steps * settings.step_examples * length
    start_id, batch_size = model.tokenizer.start_id, settings.step_examples
    feed = WindowFeed(streams, length, start_id, batch_size, settings.seed, settings.data_weight)
    held_out = replace(feed, streams=[shards.stream("validation") for shards in sets])
    if others:
        held_out = replace(
            feed, streams=[s.stream("train", "validation") for s in others], weights=None
        )
    eval_tokens = min(max(tokens // 100, 1 << 16), tokens, 10**7)
    examples = held_out.sample(eval_tokens)
    settings = settings.evaluating(len(examples))

    workers, origin = request_workers(settings.workers), _origin(settings, inputs)
    shared = [*(shards.folder for shards in sets), *model.files_to_share, *(origin or [])]
    run = Run.open("pretrain", settings, inputs, FREE, shared)
    if run.result:
        return run.result

    work = Workload(length, length, tokens, ragged=False)
    plan = make_plan(settings, model.config, work, workers)
    run.record("plan", plan.choices)
    size, epochs = count_parameters(model.config), tokens / sum(each.tokens for each in streams)
    say(f"pretrain: {size:,} parameters, {tokens:,} tokens, {epochs:.2f} times through the text")
    job = Job(
        settings,
        run.out,
        model,
        plan,
        settings.rates(model.config.width),
        NEXT_TOKEN,
        feed,
        examples,
        flops_per_token(model.config, length),
        sample_prompts=[example[0].tokens[:8].tolist() for example in examples[:2]],
        bytes_per_token=held_out.bytes_per_token if examples else None,
        origin=origin,
    )
    cluster.connect()
    start_bookkeeper()
    trained, state = train("pretrain", job)
    trained.save(run.out / "model")
    length_of_run = {"steps": settings.steps, "tokens": work.tokens}
    return run.finish(length_of_run | outcome(run.out, state, "loss"))


def _open_model(settings: PretrainSettings, shards: Shards) -> Model:
    if settings.model in PRESETS:
        config = preset(settings.model, shards.tokenizer.size)
        config = replace(config, context=max(config.context, settings.seq_len or 0))
        return Model.new(config, shards.tokenizer, settings.seed)
    try:
        return Model.open(settings.model).as_writer()
    except UserError as error:
        raise UserError(f"{error}\nThe presets are {', '.join(PRESETS)}") from None


def _settle(
    settings: PretrainSettings, model: Model, streams: list[TokenStream]
) -> PretrainSettings:
    """Fill in the defaults that depend on the model and the data."""
    fresh, config = not model.files, model.config
    if settings.extend:  # Its defaults came from its own length.
        shorter = stored_config(Location.of(settings.extend))
        require(shorter, f"--extend {settings.extend}: that is no run's --out")
        kept = {name: shorter["settings"].get(name) for name in ("batch_size", "warmup")}  # type: ignore[index]
        settings = replace(
            settings, **{k: v for k, v in kept.items() if getattr(settings, k) is None}
        )
    length = settings.length_for(config.context if settings.seq_len else min(config.context, 4096))
    optimizer = settings.optimizer or ("muon" if fresh else "adamw")
    lr = (MUON_LR if optimizer == "muon" else 0.6 / config.width) / (1 if fresh else 20)
    settings = replace(settings, seq_len=length, optimizer=optimizer, lr=settings.lr or lr)

    windows = sum(stream.count_windows(length) for stream in streams)
    if not settings.batch_size:
        # The best batch grows with about the square root of the run: 4K tokens at 1M, 512K at 10B.
        planned = replace(settings, batch_size=1).sized(windows, length).steps or 1
        tokens = 20 * count_parameters(config) if settings.steps else planned * length
        step_tokens = 2 ** round(math.log2(4 * tokens**0.5))
        settings = replace(settings, batch_size=max(1, step_tokens // length))
    return settings.sized(windows, length)


def _origin(settings: PretrainSettings, inputs: dict[str, str]) -> tuple[Location, Location] | None:
    """The run that --extend names, and its last checkpoint before the decay."""
    if not settings.extend:
        return None
    out = Location.of(settings.extend)
    changes = differences(out, "pretrain", settings, inputs, (*FREE, "steps", "decay", "extend"))
    require(not changes, f"--extend {out} is another run:\n  " + "\n  ".join(changes))
    pinned = {
        step: folder
        for step, folder in list_checkpoints(out).items()
        if (folder / "manifest.json").read_json()["pinned"]
    }
    require(pinned, f"--extend {out} has no checkpoint from before a wsd decay")
    step = max(pinned)
    require(step <= (settings.last_stable_step or 0), f"--extend {out}: this run must be longer")
    return out, pinned[step]
