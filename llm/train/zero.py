"""DeepSpeed's ZeRO. All that we use of its insides is here, and is tested at each stage."""

import contextlib
import logging
import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from llm.model.gpt import GPT, Block
from llm.model.memory import BUCKET_ELEMENTS, Sharding, is_hidden_matrix
from llm.train.group import Group
from llm.train.optimizer import Piece, PiecewiseOptimizer


def weights_dtype(sharding: Sharding, dtype: torch.dtype) -> torch.dtype:
    """At stage 0, DeepSpeed would add up the gradients of bf16 weights in bf16."""
    return dtype if sharding.zero else torch.float32


class Zero:
    def __init__(
        self,
        root: nn.Module,
        model: GPT,
        optimizer: PiecewiseOptimizer,
        sharding: Sharding,
        clip: float,
        group: Group,
    ) -> None:
        """`root` is what is called, and holds `model`. The weights are set through the pieces."""
        os.environ["DS_ACCELERATOR"] = optimizer.device.type
        import deepspeed

        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        deepspeed.ops.__compatible_ops__ = {}  # They need a compiler, and looking takes a second.
        self._deepspeed, self._model, self._stage = deepspeed, model, sharding.zero
        learning = {name: p for name, p in model.named_parameters() if p.requires_grad}
        shapes = {name: parameter.shape for name, parameter in learning.items()}
        if sharding.zero == 3:  # Gather a block at a time, so that no hook splits its graph.
            deepspeed.utils.set_z3_leaf_modules(root, [Block])
        self._engine = deepspeed.initialize(
            model=root,
            optimizer=optimizer,
            config=_config(sharding, model, clip),
            dist_init_required=False,
        )[0]

        if sharding.zero == 0 and group.size == 1:  # It would copy every gradient out and back.
            self._engine.enable_backward_allreduce = False

        for parameter in model.parameters() if sharding.zero == 0 else []:
            if not parameter.requires_grad:  # DeepSpeed takes only fp32, and then lets it be.
                parameter.data = parameter.data.to(model.dtype)

        pieces = [
            Piece(name, shapes[name], *self._locate(parameter, shapes[name].numel(), group.rank))
            for name, parameter in learning.items()
        ]
        table = group.stack(*(piece.size for piece in pieces)).long()
        for piece, sizes in zip(pieces, table.T.tolist(), strict=True):
            piece.sizes = sizes
        optimizer.adopt(pieces)
        optimizer.is_finite = lambda: self.gradient_norm().isfinite()

    def forward(self, *inputs: Any) -> Any:
        releasing = self._stage == 3 and torch.is_grad_enabled()
        with self._saving_no_weights() if releasing else contextlib.nullcontext():
            return self._engine(*inputs)

    def backward(self, loss: Tensor) -> None:
        """Gradients add up over micro-batches, and are averaged over workers."""
        self._engine.backward(loss)

    def step(self) -> None:
        self._engine.step()

    def gradient_norm(self) -> Tensor:
        """Before clipping. DeepSpeed marks a norm that is not finite as negative."""
        owner = self._engine.optimizer if self._stage else self._engine
        if getattr(owner, "overflow", False):
            return torch.tensor(math.nan)
        norm = torch.as_tensor(owner._global_grad_norm).reshape(())
        return norm.where(norm >= 0, math.nan)

    def publish(self) -> None:
        """Copy the pieces' weights into the model."""
        optimizer = self._engine.optimizer
        if self._stage == 3:
            optimizer._partition_all_parameters()
            for index in range(len(optimizer.fp16_groups)):
                optimizer._reassign_or_swap_out_partitioned_parameters(index)
        elif self._stage:
            optimizer.update_lp_params()

    def gather(self, name: str) -> Tensor:
        """A copy of one whole parameter. At stage 3, all workers must ask together."""
        parameter = self._model.get_parameter(name)
        with self._deepspeed.zero.GatheredParameters(parameter, enabled=self._stage == 3):
            return parameter.detach().to(self._model.dtype, copy=True)

    def _locate(self, parameter: Any, elements: int, rank: int) -> tuple[int, int, Tensor, int]:
        """This worker's span of a parameter, and where its fp32 master lies."""
        optimizer = self._engine.optimizer
        if self._stage == 0:
            return 0, elements, parameter, 0
        if self._stage == 3:
            index, offset, padded = optimizer.grad_position[optimizer.get_param_id(parameter)]
            start = min(rank * padded, elements)
            flat = optimizer.fp32_partitioned_groups_flat[index]
            return start, min(padded, elements - start), flat, offset
        (flat,) = optimizer.optimizer.param_groups[0]["params"]
        if (mapping := parameter._hp_mapping) is None:
            return 0, 0, flat, 0
        span = mapping.lp_fragment_address
        return span.start, span.numel, flat, mapping.hp_fragment_address.start

    @contextlib.contextmanager
    def _saving_no_weights(self) -> Iterator[None]:
        """Autograd saves views of gathered weights, which would keep them all in memory.

        Save the parameter instead, which ZeRO 3 gathers again for the backward pass.
        """
        named = self._model.named_parameters()
        matrices = [parameter for name, parameter in named if is_hidden_matrix(name)]

        def pack(tensor: Tensor) -> Any:
            address = tensor.data_ptr()
            owner = next((p for p in matrices if address and p.data_ptr() == address), None)
            return tensor.detach() if owner is None else (owner, tensor.shape, tensor.stride())

        def unpack(saved: Any) -> Tensor:
            return saved[0].detach().as_strided(*saved[1:]) if isinstance(saved, tuple) else saved

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield


def _config(sharding: Sharding, model: GPT, clip: float) -> dict[str, Any]:
    bucket = min(BUCKET_ELEMENTS, sum(parameter.numel() for parameter in model.parameters()))
    zero: dict[str, Any] = {
        "stage": sharding.zero,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket - bucket % 2,
        "stage3_prefetch_bucket_size": bucket,
        "stage3_param_persistence_threshold": model.config.width,  # Only norms stay whole.
        "stage3_max_live_parameters": 4 * bucket,
        "stage3_max_reuse_distance": 0,
        "overlap_comm": sharding.zero >= 2 and model.embed.weight.is_cuda,
    }
    if sharding.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": model.embed.weight.is_cuda}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,  # Any number of backward passes, then a step.
        "gradient_clipping": clip,
        "bf16": {"enabled": model.embed.weight.dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
