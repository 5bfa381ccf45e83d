"""The settings that every training stage has."""

import math
import re
from dataclasses import dataclass, replace
from typing import Literal, Self

from llm.errors import UserError, require
from llm.model.device import Precision
from llm.train.optimizer import Rates
from llm.workers import parse_range

BASE_WIDTH = 384
# A run may be resumed with other values of these, as they do not change what it learns.
FREE = (
    "workers",
    "zero",
    "micro_batch_tokens",
    "recompute",
    "offload",
    "compile",
    "eval_every",
    "checkpoint_every",
    "keep_checkpoints",
    "wandb",
    "chat_template",  # The model's fingerprint covers its contents.
)


@dataclass(frozen=True, kw_only=True)
class Training:
    out: str
    """The folder to write. Running the command again resumes it."""
    steps: int | None = None
    """How long to train, in optimizer steps."""
    epochs: float | None = None
    """How long to train, in passes over the data. Default: 1."""
    tokens: str | None = None
    """How long to train, in tokens, such as 10B."""
    batch_size: int | None = None
    """Examples a step, over all workers."""
    seq_len: int | None = None
    """The longest sequence, in tokens. Default: the model's context."""

    optimizer: Literal["adamw", "muon"] = "adamw"
    """Muon updates the blocks' matrices, and leaves the rest to AdamW."""
    lr: float | None = None
    """The peak learning rate. Default: chosen for the stage, the optimizer and the model."""
    schedule: Literal["wsd", "cosine", "constant"] = "cosine"
    """After the warm-up, wsd holds the rate, and then lowers it linearly."""
    warmup: int | None = None
    """Steps over which the rate rises. Default: 3% of the run, and at most 500."""
    decay: float = 0.6
    """The share of a wsd run over which the rate falls."""
    weight_decay: float = 0.0
    """Decoupled, and for the blocks' matrices only."""
    clip: float = 1.0
    """The largest norm of a step's gradient."""
    precision: Precision = "auto"
    """auto computes in bf16 where the hardware does. Master weights are always fp32."""
    seed: int = 0

    workers: int | str | None = None
    """A number, or MIN:MAX to follow the cluster's size. Default: one a GPU, or else one."""
    zero: Literal[0, 1, 2, 3] | None = None
    """The ZeRO stage. Default: the lowest that fits."""
    micro_batch_tokens: int | None = None
    """Tokens in one pass on one worker. Default: chosen from the memory."""
    recompute: bool | None = None
    """Activation checkpointing. Default: only if the run would not fit without."""
    offload: bool | None = None
    """Keep the optimizer in host memory. Default: only if the run would not fit without."""
    compile: bool | None = None
    """Use torch.compile. Default: if the run is long enough to repay it."""

    eval_data: list[str] | None = None
    """Held-out data. Default: a split of --data."""
    eval_every: int | None = None
    """Steps between evaluations. Default: as seldom as keeps their cost small."""
    checkpoint_every: str = "10m"
    """Steps, or a time such as 90s, 10m or 2h."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints to keep."""
    wandb: str | None = None
    """Also log to this Weights & Biases project. It needs the wandb extra."""

    def __post_init__(self) -> None:
        lengths = [
            length for length in (self.steps, self.epochs, self.tokens) if length is not None
        ]
        require(len(lengths) <= 1, "give only one of --steps, --epochs and --tokens")
        self.require_positive("steps", "epochs", "batch_size", "seq_len", "lr", "clip")
        self.require_positive("micro_batch_tokens", "eval_every", "keep_checkpoints", "decay")
        require(self.decay <= 1, "--decay is a share of the run: at most 1")
        self.require_not_negative("warmup", "weight_decay", "seed")
        parse_range(1 if self.workers is None else self.workers, "--workers")
        Interval.parse(self.checkpoint_every)
        parse_count(self.tokens or "1")

    def require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            valid = value is None or 0 < value < math.inf
            require(valid, f"--{name.replace('_', '-')} must be above 0, not {value}")

    def require_not_negative(self, *names: str) -> None:
        for name in names:
            valid = 0 <= (getattr(self, name) or 0) < math.inf
            require(valid, f"--{name.replace('_', '-')} cannot be negative")

    def sized(self, examples: int, example_tokens: float) -> Self:
        """Settle the length of the run in steps, for so many examples of that mean size."""
        assert self.batch_size
        wanted = parse_count(self.tokens) / example_tokens if self.tokens else None
        steps = self.steps or math.ceil((wanted or (self.epochs or 1) * examples) / self.batch_size)
        warmup = min(round(0.03 * steps), 500) if self.warmup is None else self.warmup
        return replace(self, steps=steps, epochs=None, tokens=None, warmup=warmup)

    def evaluating(self, held_out: int) -> Self:
        """Settle how often to evaluate on so many examples: seldom enough to cost little."""
        seldom = max(self.total_steps // 20, math.ceil(20 * held_out / self.step_examples), 1)
        return replace(self, eval_every=self.eval_every or seldom)

    def evaluates_at(self, step: int) -> bool:
        return step == self.total_steps or step % (self.eval_every or self.total_steps) == 0

    @property
    def total_steps(self) -> int:
        assert self.steps, "`sized` settles this"
        return self.steps

    @property
    def step_examples(self) -> int:
        assert self.batch_size, "each stage settles this"
        return self.batch_size

    def length_for(self, context: int) -> int:
        length = self.seq_len or context
        require(length <= context, f"--seq-len {length} is above the model's context of {context}")
        return length

    @property
    def last_stable_step(self) -> int | None:
        """The last step of a wsd run that would be the same in any longer run."""
        assert self.steps
        return self.steps - math.ceil(self.decay * self.steps) if self.schedule == "wsd" else None

    def rates(self, width: int) -> Rates:
        """Muon's rate carries over between widths. That of AdamW beside it falls as they grow."""
        assert self.lr, "each stage settles this"
        if self.optimizer == "adamw":
            return Rates(self.lr, None, self.weight_decay)
        return Rates(self.lr * (BASE_WIDTH / width) ** 0.5, self.lr, self.weight_decay)

    def lr_scale(self, step: int) -> float:
        """The share of the peak rate for a step, counted from 1."""
        assert self.steps and self.warmup is not None
        rise = min(1.0, step / (self.warmup + 1))
        if self.last_stable_step is not None:
            return rise * min(1, (self.steps + 1 - step) / (self.steps + 1 - self.last_stable_step))
        if self.schedule == "cosine" and step > self.warmup:
            return (
                1 + math.cos(math.pi * (step - 1 - self.warmup) / (self.steps - self.warmup))
            ) / 2
        return rise


@dataclass(frozen=True)
class Interval:
    steps: int | None = None
    seconds: float | None = None

    @staticmethod
    def parse(text: str) -> Interval:
        if re.fullmatch(r"[1-9]\d*", text):
            return Interval(steps=int(text))
        if time := re.fullmatch(r"(\d+\.?\d*)([smh])", text):
            return Interval(seconds=float(time[1]) * {"s": 1, "m": 60, "h": 3600}[time[2]])
        raise UserError(f"--checkpoint-every {text}: give steps, or a time such as 90s, 10m or 2h")

    def is_due(self, step: int, seconds_since: float) -> bool:
        return step % self.steps == 0 if self.steps else seconds_since >= (self.seconds or 0)


def parse_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:_\d+)*\.?\d*(?:E\d\d?)?)([KMBT]?)", text.upper())
    count = match and round(float(match[1]) * 1000 ** " KMBT".index(match[2] or " "))
    if not count:
        raise UserError(f"--tokens {text}: give a number such as 500K, 1.5M or 10B")
    return count
