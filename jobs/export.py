"""`raygpt export`: a model in the form that another tool reads."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pyarrow as pa

from llm.console import say
from llm.errors import require
from llm.model.stored import Model
from llm.runs import Result
from llm.sharing import require_shared
from llm.storage import Location


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    model: str
    """A stage's --out, a checkpoint, a Hugging Face folder or a hub name."""
    out: str
    """The folder to write, or for gguf, the file."""
    format: Literal["hf", "gguf"] = "hf"
    """A Hugging Face folder, or llama.cpp's file."""
    precision: Literal["fp32", "bf16", "int8"] = "fp32"
    """For gguf, that of the matrices. int8 is Q8_0."""


def export(settings: ExportSettings) -> Result:
    """Write a model as a Hugging Face folder, or as a GGUF file."""
    model, out = Model.open(settings.model), Location.of(settings.out)
    require(not out.is_file() and not out.children(), f"--out {out} is there already")
    is_folder = settings.format == "hf" or out.is_folder()
    require_shared([], out if is_folder else out.parent)
    if settings.format == "hf":
        require(settings.precision == "fp32", "--precision is for --format gguf")
        model.save(out)
    else:
        from llm.model.gguf_file import write_gguf

        out = out / "model.gguf" if is_folder else out
        with tempfile.TemporaryDirectory(prefix="raygpt-") as scratch:
            write_gguf(model.as_writer(), file := Path(scratch, "model.gguf"), settings.precision)
            with pa.memory_map(str(file)) as mapped:
                out.write(mapped.read_buffer())
    say(f"export: wrote {out}")
    return {"out": str(out)}
