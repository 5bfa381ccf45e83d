"""The commands. Each is a function of one dataclass of settings, and is imported only when run."""

import difflib
import importlib
import shlex
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llm.errors import UserError


@dataclass(frozen=True)
class Command:
    name: str
    target: str
    summary: str
    is_stage: bool = False  # It writes a folder, --out, and knows when that is finished.
    writes_once: bool = False  # It refuses an --out that is there already.
    rewrite: Callable[[list[str]], list[str]] = list  # Turns its shorthands into flags.

    @property
    def function(self) -> Callable[[Any], dict[str, Any]]:
        module, _, name = self.target.partition(":")
        return getattr(importlib.import_module(module), name)

    @property
    def settings_type(self) -> type:
        return typing.get_type_hints(self.function)["settings"]

    def parse(self, arguments: list[str], prog: str | None = None) -> Any:
        import tyro

        return tyro.cli(
            self.settings_type,
            args=self.rewrite(arguments),
            prog=prog or f"raygpt {self.name}",
            description=f"{self.summary}. With --json, the result is printed as one JSON object.",
        )


def _mark_overrides(arguments: list[str]) -> list[str]:
    """Rewrite a recipe's `--sft.lr 1e-4` as `--set sft.lr=1e-4`."""
    marked: list[str] = []
    overriding = False
    for argument in arguments:
        key, equals, value = argument.removeprefix("--").partition("=")
        if argument.startswith("--") and (overriding := "." in key):
            marked += ["--set", f"{key}={shlex.quote(value) if equals else ''}"]
        elif overriding:
            marked[-1] += f" {shlex.quote(argument)}"
        else:
            marked.append(argument)
    return marked


def _data_first(arguments: list[str]) -> list[str]:
    return ["--data", *arguments] if arguments and arguments[0][:1] != "-" else arguments


COMMANDS = {
    command.name: command
    for command in [
        Command(
            "run",
            "jobs.recipe:run_recipe",
            "Run a recipe's stages in turn",
            rewrite=_mark_overrides,
        ),
        Command(
            "tokenizer", "llm.data.bpe:train_tokenizer", "Train a byte-level BPE tokenizer", True
        ),
        Command(
            "prepare", "llm.data.prepare:prepare", "Clean text, and tokenize it into shards", True
        ),
        Command("trace", "jobs.trace:trace", "Find where a phrase in the shards came from"),
        Command("pretrain", "llm.train.pretrain:pretrain", "Train a model on shards", True),
        Command("sft", "llm.train.finetune:sft", "Fine-tune a model on conversations", True),
        Command(
            "reward", "llm.train.finetune:train_reward", "Train a reward model on preferences", True
        ),
        Command("dpo", "llm.train.finetune:dpo", "Fine-tune a model on preferences", True),
        Command("ppo", "llm.rl.stages:ppo", "Raise a model's reward with PPO", True),
        Command("grpo", "llm.rl.stages:grpo", "Raise a model's reward with GRPO", True),
        Command("inspect", "jobs.inspection:inspect", "Show records as the learner sees them"),
        Command(
            "eval",
            "llm.evals.evaluate:evaluate",
            "Measure a model, alone or against another",
            writes_once=True,
        ),
        Command("plan", "jobs.planner:plan", "Work out a run's memory, time and cost"),
        Command("scaling", "jobs.scaling:scaling", "Fit a scaling law to runs, or to a sweep"),
        Command("generate", "jobs.terminal:generate", "Continue a text"),
        Command("chat", "jobs.terminal:chat", "Talk to a model in the terminal"),
        Command(
            "index",
            "llm.retrieval.build:index",
            "Make documents searchable, for serve",
            True,
            rewrite=_data_first,
        ),
        Command("serve", "serve.launch:serve", "Serve models behind an OpenAI-compatible endpoint"),
        Command(
            "export",
            "jobs.export:export",
            "Write a Hugging Face folder, or a GGUF file",
            writes_once=True,
        ),
        Command("submit", "jobs.submit:submit", "Run any command on a cluster, as a Ray job"),
        Command("check", "jobs.check:check", "Try a cluster's storage, network and devices"),
        Command("report", "jobs.report:report", "Draw runs' curves on one HTML page"),
        Command(
            "sample-data", "jobs.sample_data:write_sample_data", "Write the quickstart's data", True
        ),
        Command("tour", "jobs.tour:tour", "Compare models' answers through a live endpoint"),
    ]
}


def find_command(name: str) -> Command:
    if name in COMMANDS:
        return COMMANDS[name]
    nearest = difflib.get_close_matches(name, COMMANDS, n=1, cutoff=0)[0]
    raise UserError(f"there is no command {name!r}; the nearest is {nearest!r}")
