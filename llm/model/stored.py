"""A model at rest: its config, its tokenizer, and weights that are read when they are asked for."""

import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from llm.chat import Renderer, with_template
from llm.errors import UserError, require
from llm.hub import MODEL_FILES, hub_source, locate
from llm.model.config import GPTConfig
from llm.model.gpt import GPT, initial_weight, parameter_shapes
from llm.model.hf_config import from_hf, to_hf
from llm.model.hf_weights import HFWeights, Weights, save_weights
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

    @staticmethod
    def new(config: GPTConfig, tokenizer: Tokenizer, seed: int) -> "Model":
        shapes = parameter_shapes(config)
        return Model(config, tokenizer, lambda name: initial_weight(name, shapes[name], seed))

    @staticmethod
    def open(name: str, chat_template: str | None = None) -> "Model":
        """Open a stage's --out, a checkpoint, a Hugging Face folder or a hub name."""
        folder = locate(name, MODEL_FILES)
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
            weights, manifest = _checkpoint_weights(folder, config), folder / "manifest.json"
            model = Model(config, tokenizer, weights, generation, manifest.files())
        else:
            stored = HFWeights(folder, config)
            model = Model(config, tokenizer, stored, generation, stored.files)
        return model.with_template(chat_template) if chat_template else model

    def as_writer(self) -> "Model":
        require(not self.config.scores, "this is a reward model: it gives scores, not text")
        return self

    def as_scorer(self) -> "Model":
        """The same body under a score head. A new head starts at zero."""
        if self.config.scores:
            return self

        def weights(name: str) -> Tensor:
            return (
                torch.zeros(1, self.config.width) if name == "head.weight" else self.weights(name)
            )

        return replace(self, config=replace(self.config, scores=True), weights=weights)

    def with_template(self, choice: str) -> "Model":
        """New control tokens get the mean of the rows that there are."""
        tokenizer = with_template(self.tokenizer, choice)
        config = replace(self.config, vocab_size=max(self.config.vocab_size, tokenizer.size))
        shapes = parameter_shapes(config)

        def weights(name: str) -> Tensor:
            tensor = self.weights(name)
            if missing := shapes[name][0] - len(tensor):
                return torch.cat([tensor, tensor.mean(0).expand(missing, -1)])
            return tensor

        return replace(self, config=config, tokenizer=tokenizer, weights=weights)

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
        model = GPT.empty(self.config, device, dtype, weights=dtype).requires_grad_(False)
        for name, parameter in model.named_parameters():
            parameter.copy_(self.weights(name))
        return model

    def save(self, folder: Location) -> None:
        save_weights(folder, self.config, self.weights)
        self.save_description(folder)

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


def _checkpoint_weights(folder: Location, config: GPTConfig) -> Weights:
    tensors, shapes = SlicedTensors(folder), parameter_shapes(config)
    return lambda name: tensors.read(f"model/{name}/weight", 0, shapes[name].numel()).view(
        shapes[name]
    )
