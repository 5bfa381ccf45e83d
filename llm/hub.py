"""From the name that a user gives a model to the folder that holds it."""

import os
import re

from llm.errors import UserError, require
from llm.storage import Location

TOKENIZER_FILES = ["*.json", "*.jinja"]
MODEL_FILES = [*TOKENIZER_FILES, "model*.safetensors"]
USUAL_FOLDERS = ("runs", "out", "output", "outputs", "models", "checkpoints", "data")


def locate(name: str, hub_files: list[str], revision: str | None = None) -> Location:
    """Resolve a stage's --out, a checkpoint, a Hugging Face folder or a hub name."""
    folder = Location.of(name)
    if folder.is_folder():
        return folder / "model" if (folder / "model").is_folder() else folder
    require(looks_like_hub_name(name), f"{name}: no such model folder")

    import huggingface_hub  # Slow to import, and most models are local.

    nested = any("/" in pattern for pattern in hub_files)
    try:
        path = huggingface_hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=hub_files,
            ignore_patterns=["*/*"] * (not nested),
        )
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"{name} is no folder, and the hub did not give it: {reason}") from None
    return Location.of(path)


def split_suffix(name: str) -> tuple[str, str]:
    """FILE.py:NAME and MODEL:LABEL as their two parts. Any other name has no second."""
    match = re.fullmatch(r"(.+):([^:/]+)", name)
    is_whole = not match or name.startswith(("http://", "https://")) or os.path.exists(name)
    return (name, "") if is_whole or not match else (match[1], match[2])


def looks_like_hub_name(name: str) -> bool:
    """A mistyped path is not sent to the hub."""
    owner = name.split("/")[0]
    is_path = owner in USUAL_FOLDERS or os.path.exists(owner)
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not is_path


def hub_source(folder: Location) -> tuple[str, str] | None:
    """The name and revision of a model in the hub's cache, by which any node can fetch it."""
    match = re.search(r"/models--([^/]+)/snapshots/(\w+)(/|$)", folder.uri)
    return (match[1].replace("--", "/"), match[2]) if match and folder.is_local else None
