"""Packs the local files that a command names, so that it can run elsewhere."""

import os
import shutil
from pathlib import Path
from typing import Any

from jobs.commands import find_command
from jobs.recipe import RecipeSettings, inputs_of, resolve
from llm.data.paths import match_glob
from llm.errors import require
from llm.evals.tasks import labels_file
from llm.hub import split_suffix
from llm.model.config import PRESETS
from llm.storage import Location
from llm.user_code import imported_neighbours
from serve.assistant.settings import BUILT_IN_TOOLS

MOST_BYTES = 100 << 20
KEYWORDS = (*PRESETS, *BUILT_IN_TOOLS, "none", "default")  # Even if a file has such a name.


class Shipment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.requirements: list[str] = []
        self._room = MOST_BYTES
        self._shipped: dict[str, str] = {}

    def pack(self, words: list[str]) -> list[str]:
        """Check the command here, and return it with flags that point at the shipped copies."""
        require(words[0] not in ("submit", "chat", "report"), f"{words[0]} cannot run as a job")
        settings = find_command(words[0]).parse([word for word in words[1:] if word != "--json"])
        out = getattr(settings, "out", None)
        require(
            out is None or "://" in out or out.startswith("/"),
            f"--out {out} would be deleted with the job: give a URI, or a shared mount's full path",
        )
        if not isinstance(settings, RecipeSettings):
            return words + self._redirect(settings, "--", out)
        stages = resolve(settings, check_inputs=False)
        flags = [w for s in stages for w in self._redirect(s.settings, f"--{s.command.name}.", out)]
        recipe = self._ship(settings.recipe) if Path(settings.recipe).is_file() else settings.recipe
        return [recipe if word == settings.recipe else word for word in words] + flags

    def _redirect(self, settings: Any, prefix: str, out: str | None) -> list[str]:
        flags = []
        for name, paths in inputs_of(settings).items():
            if name == "database":  # A copy would lack its journal, and all later writes.
                require(os.path.isabs(paths[0]), "--database must be a shared mount's full path")
                continue
            found = [path for pattern in paths for path in _expand(pattern)]
            made_there = (f"{out.rstrip('/')}/",) if out else ()
            shipped = [
                path if path in KEYWORDS or path.startswith(made_there) else self._ship(path)
                for path in found
            ]
            if shipped != paths:
                flags += [prefix + name.replace("_", "-"), *shipped]
        return flags

    def _ship(self, name: str) -> str:
        """Where the job finds it. What is not here must be a URI, a hub name, or on the cluster."""
        if name not in self._shipped:
            self._shipped[name] = self._copy(name)
        return self._shipped[name]

    def _copy(self, name: str) -> str:
        text = split_suffix(name)[0]
        path = Path(text).expanduser()
        if "://" in name or not path.exists():
            return name
        # A stage's --out stands for its model, without its checkpoints.
        source = Location.of(path / "model" if (path / "model/config.json").is_file() else path)
        files = {Path(file.uri): size for file, size in source.files().items()}
        root = Path(source.uri)
        if labels := labels_file(source):
            files[Path(labels.uri)] = labels.size()
        if path.suffix == ".py":
            files |= {file: file.stat().st_size for file in imported_neighbours(root)}
            if (beside := root.with_name("requirements.txt")).is_file():
                self.requirements += read_requirements(str(beside))
        if sum(files.values()) > self._room:
            require(
                path.is_absolute(),
                f"{name} takes the inputs over {MOST_BYTES >> 20} MB: put it in object storage",
            )
            return name  # The job will check that it is on a shared mount.
        self._room -= sum(files.values())
        target = Path(str(len(self._shipped)), Path(Location.of(path).uri).name)
        base, copy = (root.parent, target.parent) if root.is_file() else (root, target)
        for file in files:
            place = self.folder / copy / file.relative_to(base)
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, place)
        return f"./{target}{name.removeprefix(text)}"


def read_requirements(path: str) -> list[str]:
    require((file := Location.of(path)).is_file(), f"{path}: no such file")
    lines = (line.partition(" #")[0].strip() for line in file.read_text().splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def _expand(pattern: str) -> list[str]:
    """A glob that matches nothing here is left for the job."""
    wild = "*" in pattern and "://" not in pattern
    found = match_glob(Location.of(pattern).uri) if wild else {}
    return [
        file.uri if os.path.isabs(pattern) else os.path.relpath(file.uri) for file in found
    ] or [pattern]
