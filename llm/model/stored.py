"""A model at rest: its config, its tokenizer, and weights that are read when they are asked for."""

import zlib
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from llm.chat import Renderer, with_template
from llm.errors import UserError, require
from llm.hub import MODEL_FILES, hub_source, locate
from llm.model.config import Adapter, GPTConfig
from llm.model.gpt import GPT, initial_weight, parameter_shapes
from llm.model.hf_config import from_hf, to_hf
from llm.model.hf_weights import HFWeights, Weights, save_weights
from llm.model.layers import learns, merge
from llm.model.tensor_files import SlicedTensors
from llm.storage import Location, fingerprint
from llm.tokenizer import Tokenizer


@dataclass(frozen=True)
class Model:
    config: GPTConfig
    tokenizer: Tokenizer
    weights: Weights
    generation: dict[str, Any] = field(default_factory=dict)  # generation_config.json
    files: dict[Location, int] = field(default_factory=dict)  # What the weights are read from.
    source: str = ""  # Where it was opened from.

    @staticmethod
    def new(config: GPTConfig, tokenizer: Tokenizer, seed: int) -> Model:
        shapes = parameter_shapes(config)
        return Model(config, tokenizer, lambda name: initial_weight(name, shapes[name], seed))

    @staticmethod
    def open(name: str, chat_template: str | None = None, revision: str | None = None) -> Model:
        """Open a stage's --out, a checkpoint, a Hugging Face folder or a hub name."""
        folder = locate(name, MODEL_FILES, revision)
        require(
            (folder / "config.json").is_file(), f"{name} holds no finished model: no config.json"
        )
        hf = (folder / "config.json").read_json()
        try:
            config = from_hf(hf)
        except UserError as error:
            raise UserError(f"{folder / 'config.json'}: {error}") from None
        tokenizer = Tokenizer.load(folder)
        require(
            tokenizer.size <= config.vocab_size,
            f"{name}: {tokenizer.size} ids in the tokenizer, but {config.vocab_size} in the model",
        )
        generation = {"eos_token_id": hf.get("eos_token_id")}
        if (folder / "generation_config.json").is_file():
            generation |= (folder / "generation_config.json").read_json()

        if (folder / "manifest.json").is_file():
            model = _from_checkpoint(folder, config, tokenizer)
            files = (folder / "manifest.json").files()
        else:
            stored = HFWeights(folder, config)
            model, files = Model(config, tokenizer, stored), stored.files
        model = replace(
            _centred(model) if config.classic and config.tied else model,
            generation=generation,
            files=files | (folder / "config.json").files(),
            source=name if hub_source(folder) else str(folder),
        )
        return model.with_template(chat_template) if chat_template else model

    def as_writer(self) -> Model:
        require(not self.config.scores, "this is a reward model: it gives scores, not text")
        return self

    def as_scorer(self) -> Model:
        """The same body under a score head. A new head starts at zero."""
        if self.config.scores:
            return self

        def weights(name: str) -> Tensor:
            return (
                torch.zeros(1, self.config.width) if name == "head.weight" else self.weights(name)
            )

        return replace(self, config=replace(self.config, scores=True), weights=weights)

    def with_template(self, choice: str) -> Model:
        return self.with_tokenizer(with_template(self.tokenizer, choice))

    def with_tokenizer(self, tokenizer: Tokenizer) -> Model:
        """A new control token starts as its name, and a new end of turn as the end of text.

        The mean of all rows lies among the rarest tokens, which a model would write in its place.
        """
        config = replace(self.config, vocab_size=max(self.config.vocab_size, tokenizer.size))
        shapes = parameter_shapes(config)

        def like(id: int) -> list[int]:
            name = tokenizer.decode([id], keep_special=True).strip("<|>")
            return [tokenizer.eos_id] if name == "end" else tokenizer.encode(name)

        def weights(name: str) -> Tensor:
            tensor = self.weights(name)
            if shapes[name][0] > len(tensor):
                rows = (tensor[like(id)].mean(0) for id in range(len(tensor), tokenizer.size))
                return torch.cat([tensor, torch.stack([*rows])])
            return tensor

        return replace(self, config=config, tokenizer=tokenizer, weights=weights)

    def with_adapter(self, rank: int | None, seed: int) -> Model:
        """A new adapter changes nothing yet."""
        if rank is None:
            return self
        special = (token["id"] for token in self.tokenizer.added.values() if token["special"])
        config = replace(
            self.config, adapter=Adapter(rank, (*special,) or (self.tokenizer.eos_id,))
        )
        fresh = Model.new(config, self.tokenizer, seed).weights
        return replace(
            self, config=config, weights=lambda n: (fresh if ".lora_" in n else self.weights)(n)
        )

    def merged(self) -> Model:
        """The plain model that does what this one does with its adapter."""
        if not (adapter := self.config.adapter):
            return self
        names, config = parameter_shapes(self.config), replace(self.config, adapter=None)
        return replace(
            self, config=config, weights=lambda n: merge(n, self.weights, adapter, names)
        )

    @cached_property
    def stop_ids(self) -> list[int]:
        """The end of a turn comes first, if there is a chat template."""
        tokenizer, stored = self.tokenizer, self.generation.get("eos_token_id")
        ids = [tokenizer.eos_id, *(stored if isinstance(stored, list) else [stored])]
        if tokenizer.chat_template is not None:
            ids[:0] = tokenizer.encode_markup(Renderer(tokenizer).end_of_turn)[-1:]
        return [id for id in dict.fromkeys(ids) if id is not None]

    @property
    def fingerprint(self) -> str:
        template = zlib.crc32(str(self.tokenizer.chat_template).encode())
        return f"{fingerprint(self.files)}-{self.tokenizer.fingerprint}-{template:08x}"

    @property
    def files_to_share(self) -> list[Location]:
        """Those that other nodes must see. They can fetch a hub model themselves."""
        return [file for file in self.files if not hub_source(file)]

    def build(self, device: torch.device, dtype: torch.dtype) -> GPT:
        """The model for inference."""
        plain = self.merged()
        model = GPT.empty(plain.config, device, dtype, weights=dtype).requires_grad_(False)
        for name, parameter in model.named_parameters():
            parameter.copy_(plain.weights(name))
        return model

    def save(self, folder: Location) -> None:
        plain = self.merged()
        save_weights(folder, plain.config, plain.weights)
        self.save_description(folder)

    @property
    def adapter_entry(self) -> dict[str, Any] | None:
        """For a checkpoint's manifest, which holds only what learns."""
        if not self.config.adapter:
            return None
        revision = next((found[1] for found in map(hub_source, self.files) if found), None)
        base = {"base": self.source, "revision": revision, "fingerprint": fingerprint(self.files)}
        return base | asdict(self.config.adapter)

    def save_description(self, folder: Location) -> None:
        """Everything but the weights. config.json goes last, as it marks a folder as whole."""
        tokenizer = self.tokenizer
        # transformers scores the last token that is not padding, so that must not end a turn.
        pad = tokenizer.added.get(tokenizer.settings.get("pad_token") or "", {}).get("id")
        ids = {
            "bos_token_id": tokenizer.start_id,
            "eos_token_id": self.stop_ids,
            "pad_token_id": None if pad == self.stop_ids[0] else pad,
        }
        tokenizer.save(folder)
        generation = {key: value for key, value in self.generation.items() if key[0] != "_"}
        (folder / "generation_config.json").write_json(generation | ids)
        (folder / "config.json").write_json(
            to_hf(self.config) | ids | {"eos_token_id": self.stop_ids[0]}
        )


def _centred(model: Model) -> Model:
    """Move what all tokens' embeddings share into those of the positions.

    No probability changes. But GPT-2's head multiplies such channels by about 200, so rounding
    them to bf16 would change its likeliest token one time in twenty.
    """

    def weights(name: str) -> Tensor:
        if name not in ("embed.weight", "embed_position.weight"):
            return model.weights(name)
        tokens = model.weights("embed.weight").float()
        spread, mean = torch.std_mean(tokens[:: len(tokens) // 1024 + 1], 0)
        shared = mean * (mean.abs() > 3 * spread)
        return tokens - shared if name == "embed.weight" else model.weights(name) + shared

    return replace(model, weights=weights)


def _from_checkpoint(folder: Location, config: GPTConfig, tokenizer: Tokenizer) -> Model:
    tensors, base = SlicedTensors(folder), None
    if entry := tensors.manifest.get("adapter"):
        config = replace(config, adapter=Adapter(entry["rank"], tuple(entry["rows"])))
        base = Model.open(entry["base"], revision=entry["revision"])
        require(
            fingerprint(base.files) == entry["fingerprint"],
            f"{folder} adapts {entry['base']}, which has changed since",
        )
        base = base.with_tokenizer(tokenizer)
    shapes = parameter_shapes(config)

    def weights(name: str) -> Tensor:
        if base and not learns(name, config):
            return base.weights(name)
        return tensors.read(f"model/{name}/weight", 0, shapes[name].numel()).view(shapes[name])

    return Model(config, tokenizer, weights).merged()
