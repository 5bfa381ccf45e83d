"""Texts as unit vectors, by an encoder in the layout of sentence-transformers."""

import numpy as np
import torch
from numpy.typing import NDArray

from llm.errors import require
from llm.model.outside import Encoded, Loaded, OutsideModel

Vectors = NDArray[np.float32]  # [texts, width]
POOLINGS = ("pooling_mode_mean_tokens", "pooling_mode_cls_token")


def pools_by_mean(source: OutsideModel) -> bool:
    """Or else by its first token. A model that wants anything more is refused."""
    folder = source.folder
    pooling, modules = folder / "1_Pooling/config.json", folder / "modules.json"
    config = pooling.read_json() if pooling.is_file() else {POOLINGS[0]: True}
    modes = [name for name, chosen in config.items() if name.startswith("pooling_") and chosen]
    steps = {step["type"] for step in modules.read_json()} if modules.is_file() else set()
    plain = all(step.endswith(("Transformer", "Pooling", "Normalize")) for step in steps)
    require(
        plain and len(modes) == 1 and modes[0] in POOLINGS,
        f"{source.name}: an encoder must end by taking its tokens' mean, or its first token",
    )
    return modes[0] == POOLINGS[0]


class Embedder:
    def __init__(self, source: OutsideModel, dtype: torch.dtype) -> None:
        self.name, self._by_mean = source.name, pools_by_mean(source)
        self.loaded = Loaded(source, dtype, classifies=False)

    def embed(self, texts: list[str]) -> Vectors:
        """Of as much of each as the encoder can read."""
        loaded = self.loaded
        return self.embed_encoded(loaded.encode(texts, truncation=True, max_length=loaded.limit))

    def embed_encoded(self, inputs: list[Encoded]) -> Vectors:
        found = torch.empty(len(inputs), self.loaded.model.config.hidden_size)
        for rows, outputs, mask in self.loaded.passes(inputs):
            hidden = outputs.last_hidden_state.float()  # [rows, tokens, width]
            pooled = (hidden * mask[..., None]).sum(1) if self._by_mean else hidden[:, 0]
            found[rows] = torch.nn.functional.normalize(pooled).cpu()
        return found.numpy()
