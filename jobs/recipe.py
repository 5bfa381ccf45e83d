"""`raygpt run`: a YAML file of stages, each of which takes up where the last left off."""

import dataclasses
import json
import shlex
from dataclasses import dataclass, field
from importlib import resources
from typing import Annotated, Any

import tyro
import yaml
from rich.table import Table

from jobs.commands import Command, find_command
from llm.console import output, say
from llm.data.paths import match_glob
from llm.data.readers import TextSettings
from llm.data.records import field_names
from llm.errors import UserError, require
from llm.hub import looks_like_hub_name, split_suffix
from llm.runs import Result
from llm.storage import Location
from llm.train.journal import require_wandb
from llm.workers import request_workers

SHIPPED = resources.files("jobs") / "recipes"
INPUTS: tuple[str, ...] = ("data", "eval_data", "model", "tokenizer", "chat_template")
INPUTS += ("reward", "eval_reward", "pretrain_data", "block", "exclude", "baseline", "shot_data")
INPUTS += ("index", "encoder", "tools", "database", "guard", "compare")
# These may hold a name that is no path.
NAMED: tuple[str, ...] = (
    "model",
    "baseline",
    "tokenizer",
    "reward",
    "eval_reward",
    "encoder",
    "tools",
    "guard",
)
NAMED += ("compare",)
# For each command, the settings that default to the --out of the latest of some earlier stages.
WRITERS = ("pretrain", "sft", "dpo", "ppo", "grpo")
HANDOVERS: dict[str, dict[str, tuple[str, ...]]] = {
    "prepare": {"tokenizer": ("tokenizer",)},
    "pretrain": {"data": ("prepare",)},
    **{name: {"model": WRITERS, "reward": ("reward",)} for name in ("ppo", "grpo")},
    **{
        name: {"model": WRITERS}
        for name in ("sft", "reward", "dpo", "eval", "generate", "chat", "export")
    },
    "serve": {"model": WRITERS, "index": ("index",)},
}


@dataclass(frozen=True, kw_only=True)
class RecipeSettings:
    recipe: tyro.conf.Positional[str]
    """A YAML file, or one of quickstart, assistant, gsm8k, gpt2-124m, 1b, 7b or ppo-8b."""
    out: str
    """The folder under which each stage gets its own."""
    set: Annotated[list[str], tyro.conf.UseAppendAction] = field(default_factory=list)
    """STAGE.SETTING=VALUE, which overrides the recipe. --STAGE.SETTING VALUE does the same."""


@dataclass(frozen=True)
class Stage:
    command: Command
    settings: Any


def run_recipe(settings: RecipeSettings) -> Result:
    """Run the stages in order. Those that have finished are skipped."""
    stages, results = resolve(settings), Result()
    for stage in stages:  # Not after hours of the stages before it.
        if workers := getattr(stage.settings, "workers", None):
            request_workers(workers, f"--{stage.command.name}.workers")
        require_wandb(getattr(stage.settings, "wandb", None))
        field_names(getattr(stage.settings, "columns", None))
    for stage in stages:
        results[stage.command.name] = _run(stage, Location.of(settings.out), results)
        if status := results[stage.command.name].get("exit_status"):
            say(f"{stage.command.name} did not pass, so the recipe stops here")
            return results | {"exit_status": status}
    _summarise(results)
    if writers := [stage for stage in stages if stage.command.name in WRITERS]:
        say(f"Serve the model with: raygpt serve --model {shlex.quote(writers[-1].settings.out)}")
    return results


def _run(stage: Stage, out: Location, earlier: Result) -> Result:
    """What a command did is remembered for it, if it would refuse to write twice."""
    if not stage.command.writes_once or not stage.settings.out:
        return stage.command.function(stage.settings)
    note, written = out / f".{stage.command.name}.json", Location.of(stage.settings.out)
    given = json.dumps([repr(stage.settings), earlier], sort_keys=True)
    is_there = written.is_file() or written.is_folder()
    if not (is_there and note.is_file() and note.read_json()["given"] == given):
        note.write_json({"given": given, "result": stage.command.function(stage.settings)})
    return note.read_json()["result"]


def resolve(settings: RecipeSettings, check_inputs: bool = True) -> list[Stage]:
    """Every stage's settings. A mistake in the last one is found before the first one runs."""
    recipe, out = _read(settings.recipe), settings.out.rstrip("/")
    for override in settings.set:
        key, _, value = override.partition("=")
        name, _, setting = key.partition(".")
        require(name in recipe, f"--{key}: the recipe's stages are {', '.join(recipe)}")
        if setting in ("steps", "epochs", "tokens"):  # They are three ways to say one thing.
            recipe[name] = {
                k: v for k, v in recipe[name].items() if k not in ("steps", "epochs", "tokens")
            }
        try:
            recipe[name][setting.replace("-", "_")] = shlex.split(value)
        except ValueError as error:
            raise UserError(f"--set {override}: {error}. Use --{key} VALUE instead") from None

    stages: list[Stage] = []
    for name, given in recipe.items():
        command, defaults = find_command(name), dict[str, Any]()
        for setting, sources in HANDOVERS.get(name, {}).items():
            if earlier := [stage for stage in stages if stage.command.name in sources]:
                defaults[setting] = earlier[-1].settings.out
        if name == "prepare" and stages and stages[-1].command.name == "tokenizer":
            same = [] if "data" in given else dataclasses.fields(TextSettings)
            defaults |= {each.name: getattr(stages[-1].settings, each.name) for each in same}
        if command.is_stage:
            defaults["out"] = f"{out}/{name}"
        stages.append(Stage(command, command.parse(_flags(command, defaults | given, out), name)))
        if check_inputs:
            _check_inputs(stages[-1], out)
    return stages


def _read(name: str) -> dict[str, dict[str, Any]]:
    shipped = {file.name.removesuffix(".yaml"): file for file in SHIPPED.iterdir()}
    file = Location.of(str(shipped.get(name, name)))
    require(file.is_file(), f"{name}: no such file; the shipped recipes are {', '.join(shipped)}")
    try:
        # Values stay as they were written, and are read as the flags would read them.
        recipe = yaml.load(file.read(), _Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML: {error}") from None
    require(
        isinstance(recipe, dict) and all(isinstance(v or {}, dict) for v in recipe.values()),
        f"{file} must map each command to its settings",
    )
    return {
        stage: {key.replace("-", "_"): value for key, value in (given or {}).items()}
        for stage, given in recipe.items()
    }


class _Loader(yaml.BaseLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:  # YAML would keep the last, and say nothing.
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value} comes twice", problem_mark=key.start_mark
                )
        return super().construct_mapping(node, deep)


def _flags(command: Command, values: dict[str, Any], out: str) -> list[str]:
    types = {f.name: f.type for f in dataclasses.fields(command.settings_type)}
    flags = []
    for name, value in values.items():
        words = [
            str(word).replace("{out}", out)
            for word in (value if isinstance(value, list) else [value])
        ]
        flag, said = name.replace("_", "-"), " ".join(words).lower()
        if types.get(name) is bool and said in ("", "true", "false"):
            flags.append(f"--no-{flag}" if said == "false" else f"--{flag}")
        elif types.get(name) == bool | None:
            flags += [f"--{flag}", said.capitalize()]
        else:
            flags += [f"--{flag}={words[0]}"] if len(words) == 1 else [f"--{flag}", *words]
    return flags


def inputs_of(settings: Any) -> dict[str, list[str]]:
    """The settings that may name files, each as a list."""
    given = {name: value for name, value in vars(settings).items() if name in INPUTS and value}
    return {name: [value] if isinstance(value, str) else value for name, value in given.items()}


def _check_inputs(stage: Stage, out: str) -> None:
    for name, paths in inputs_of(stage.settings).items():
        for given in paths:
            path = split_suffix(given)[0]
            if path.startswith(("http://", "https://")):
                continue
            place = Location.of(path)
            if place.uri.startswith(f"{Location.of(out)}/") or place.is_file() or place.is_folder():
                continue
            if "*" in path and match_glob(place.uri):
                continue
            named = name in NAMED and path[-3:] != ".py"
            require(
                (named and looks_like_hub_name(path))
                or (name, path) == ("chat_template", "default"),
                f"{stage.command.name}: {path}: no such file or folder",
            )


def _summarise(results: dict[str, Result]) -> None:
    table = Table("stage", "on held-out data", "before", "after")
    for stage, result in results.items():
        if (held := result.get("held_out")) and held["after"] is not None:
            table.add_row(stage, held["measure"], f"{held['before']:.3f}", f"{held['after']:.3f}")
    if table.rows:
        output.print(table)
