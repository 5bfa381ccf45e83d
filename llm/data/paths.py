"""From the paths, folders and globs that a user gives, to files."""

import re
from collections.abc import Iterable

from llm.errors import require
from llm.storage import Location


def find_files(paths: Iterable[str]) -> dict[Location, int]:
    """The size of each file that the paths or globs name. A folder stands for those below it."""
    files: dict[Location, int] = {}
    for path in paths:
        location = Location.of(path)
        if "*" in path and not location.is_file():
            found = match_glob(location.uri)
            require(found, f"{path}: no file matches")
        else:
            require(location.is_file() or location.is_folder(), f"{path}: no such file or folder")
            found = location.files()
            require(found, f"{path}: the folder has no files")
        files |= found
    return dict(sorted(files.items()))


def match_glob(pattern: str) -> dict[Location, int]:
    """`*` is any part of a name, and `**` any folders."""
    folder = Location(pattern.partition("*")[0].rpartition("/")[0] or "/")
    wild = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*"}
    parts = (wild.get(part) or re.escape(part) for part in re.split(r"(\*\*/?|\*)", pattern))
    matches = re.compile("".join(parts) + "(/.*)?").fullmatch
    return {file: size for file, size in folder.files().items() if matches(file.uri)}
