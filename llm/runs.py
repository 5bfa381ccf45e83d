"""A stage's --out folder: what it was run with, and whether it has finished."""

import dataclasses
import fcntl
import os
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from importlib import metadata
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

import yaml

from llm.console import say
from llm.errors import UserError, require
from llm.sharing import require_shared
from llm.storage import Location

Result = dict[str, Any]
VERSIONED = ("raygpt", "torch", "ray", "deepspeed", "tokenizers", "pyarrow")
OUTPUTS = {
    "model",
    "checkpoints",
    "metrics.jsonl",
    "manifest.json",
    "tokenizer.json",
    "result.json",
}
SIDE_OUTPUTS = {"report.json", ".work", "chat_template.jinja", "tokenizer_config.json"}
SIDE_OUTPUTS |= {"tensorboard", "reference.safetensors", "passages.sqlite", "vectors.safetensors"}
_locks: WeakValueDictionary[Location, BinaryIO] = WeakValueDictionary()


@dataclass(frozen=True)
class Run:
    out: Location
    result: Result | None
    lock: BinaryIO | None = None

    @staticmethod
    def open(
        command: str,
        settings: Any,
        inputs: dict[str, str],
        free: tuple[str, ...] = (),
        shared: Iterable[Location] = (),
        writes: Iterable[str] = (),
    ) -> Run:
        """Start a run in `settings.out`, or take up the same run again.

        `inputs` maps the settings that name files to their fingerprints, which count in place of
        the names. The `free` settings may change without making it another run. Workers will
        read the `shared` files. It `writes` some files that other stages do not.
        """
        out = Location.of(settings.out)
        require(not out.is_file(), f"--out {out} is a file")
        names = {child.name for child in out.children()}
        present = names & OUTPUTS
        require(
            stored_config(out)
            or names.isdisjoint({"config.yaml", *OUTPUTS, *SIDE_OUTPUTS, *writes}),
            f"--out {out} holds files that raygpt would overwrite: choose another folder",
        )
        if present - {"metrics.jsonl"}:
            changes = differences(out, command, settings, inputs, free)
            require(
                not changes,
                f"--out {out} holds another run. Choose another folder, or undo this:\n  "
                + "\n  ".join(changes),
            )
        if "result.json" in present:
            say(f"{command}: {out} is already finished")
            return Run(out, (out / "result.json").read_json())
        require_shared(shared, out)
        lock = _lock(out) if out.is_local else None
        config = {
            "command": command,
            "settings": _values(settings),
            "inputs": inputs,
            "started": started_on(settings.out),
            "versions": {name: _version(name) for name in VERSIONED},
        }
        _write_config(out, config)
        return Run(out, None, lock)

    def record(self, name: str, choices: dict[str, Any]) -> None:
        """Add to config.yaml what could be settled only once the workers were known."""
        _write_config(self.out, (stored_config(self.out) or {}) | {name: choices})

    def finish(self, result: Result) -> Result:
        (self.out / "result.json").write_json(result)
        if self.lock:
            self.lock.close()
        return result


def improvement(measure: str, before: float | None, after: float | None) -> Result:
    """The part of a result that says what a stage did for held-out data."""
    return {"held_out": {"measure": measure, "before": before, "after": after}}


def stored_config(out: Location) -> dict[str, Any] | None:
    file = out / "config.yaml"
    try:
        config = yaml.safe_load(file.read()) if file.is_file() else None
    except yaml.YAMLError:  # It is another tool's.
        return None
    ours = isinstance(config, dict) and {"command", "settings", "inputs"} <= config.keys()
    return config if ours else None


def started_on(out: str) -> datetime:
    """When the run in `out` was first started, or else now."""
    config = stored_config(Location.of(out)) or {}
    return config.get("started") or datetime.now().replace(microsecond=0)


def differences(
    out: Location, command: str, settings: Any, inputs: dict[str, str], free: tuple[str, ...]
) -> list[str]:
    """What sets these settings apart from those of the run in `out`."""
    old = stored_config(out)
    assert old
    if old["command"] != command:
        return [f"the command was {old['command']}, and is now {command}"]
    changes = []
    for name, value in _values(settings).items():
        flag, before = "--" + name.replace("_", "-"), old["settings"].get(name, value)
        if name in ("out", *free):
            continue
        if old["inputs"].get(name) != inputs.get(name):
            changes.append(f"the contents of {flag} differ from those of {before}")
        elif before != value and name not in inputs:
            changes.append(f"{flag} was {before}, and is now {value}")
    return changes


def _lock(out: Location) -> BinaryIO:
    """It is held until the run finishes, or is dropped, or its process ends."""
    if (held := _locks.get(out)) is None or held.closed:
        os.makedirs(out.uri, exist_ok=True)
        held = _locks[out] = open((out / ".lock").uri, "ab")  # noqa: SIM115
    try:
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"--out {out} is in use by a command that is still running") from None
    except OSError:  # Some network filesystems have no locks.
        pass
    return held


def _write_config(out: Location, config: dict[str, Any]) -> None:
    (out / "config.yaml").write(yaml.safe_dump(config, sort_keys=False).encode())


def _values(settings: Any) -> dict[str, Any]:
    return dict(yaml.safe_load(yaml.safe_dump(dataclasses.asdict(settings), sort_keys=False)))


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)
