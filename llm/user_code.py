"""A function in the user's own file, named as FILE.py:NAME."""

import ast
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from llm.errors import UserError, require
from llm.hub import split_suffix
from llm.storage import Location, fingerprint


@dataclass(frozen=True)
class UserFunction:
    """It travels to workers by its name, and each of them runs the file."""

    file: Location
    name: str

    @staticmethod
    def open(given: str, flag: str) -> UserFunction:
        path, name = split_suffix(given)
        require(name, f"{flag} {given}: name the function, as in {given}:NAME")
        require(Location.of(path).is_file(), f"{flag} {path}: no such file")
        function = UserFunction(Location.of(path), name)
        function.find()
        return function

    @property
    def fingerprint(self) -> str:
        near = imported_neighbours(Path(self.file.uri)) if self.file.is_local else ()
        files = sorted({self.file, *map(Location.of, near)}, key=str)
        return f"{fingerprint({file: file.size() for file in files})}:{self.name}"

    def find(self) -> Callable[..., Any]:
        """Run the file once, as a module that can import its neighbours."""
        key = f"user_code_{fingerprint(self.file.files())}"
        if getattr(sys.modules.get(key), "__file__", None) != str(self.file):
            module = sys.modules[key] = ModuleType(key)
            module.__file__ = str(self.file)
            sys.path.append(os.path.dirname(module.__file__))
            try:
                exec(compile(self.file.read(), module.__file__, "exec"), vars(module))
            except Exception as error:
                del sys.modules[key]
                raise self.blame(error) from None
        function = getattr(sys.modules[key], self.name, None)
        if not callable(function):
            raise UserError(f"{self.file} has no function {self.name!r}")
        return function

    def blame(self, error: Exception) -> UserError:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self.file)]
        place = lines[-1] if lines else self.name
        return UserError(f"{self.file}:{place}: {type(error).__name__}: {error}")


def imported_neighbours(script: Path) -> set[Path]:
    """The script, and the files and folders beside it that it imports, directly or not."""
    files = [script]
    for file in files:
        try:
            nodes = list(ast.walk(ast.parse(file.read_bytes())))
        except SyntaxError as error:
            raise UserError(f"{file}:{error.lineno}: {error.msg}") from None
        names = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
        names += [n.module for n in nodes if isinstance(n, ast.ImportFrom) and n.module]
        for top in {name.partition(".")[0] for name in names}:
            found = [*script.parent.glob(f"{top}.py"), *script.parent.glob(f"{top}/**/*.py")]
            files += [path for path in found if path not in files]
    return set(files)
