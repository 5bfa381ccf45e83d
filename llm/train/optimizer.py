"""Muon and AdamW over the flat slices into which ZeRO cuts the parameters."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from llm.model.memory import is_hidden_matrix

BETAS, EPSILON = (0.9, 0.95), 1e-10
# Odd quintics. Each is the closest to 1 over what the last one leaves, starting from [0.01, 1.02].
NEWTON_SCHULZ = [(7.9428, -22.2885, 15.8246), (3.588, -2.5848, 0.4894), (2.6611, -1.9139, 0.4195)]


@dataclass(frozen=True)
class Rates:
    adamw: float
    muon: float | None  # None leaves the matrices to AdamW too.
    weight_decay: float


@dataclass
class Piece:
    """This worker's span of one flattened parameter. It may be empty."""

    name: str
    shape: torch.Size
    start: int
    size: int
    flat: Tensor  # The fp32 tensor that holds it, and whose `grad` holds its gradient.
    offset: int
    sizes: list[int] = field(default_factory=list)  # Every worker's.
    moments: dict[str, Tensor] = field(default_factory=dict)

    @property
    def weight(self) -> Tensor:
        return self.flat.detach().view(-1)[self.offset : self.offset + self.size]

    @property
    def gradient(self) -> Tensor:
        assert self.flat.grad is not None
        return self.flat.grad.reshape(-1)[self.offset : self.offset + self.size]

    @property
    def is_split(self) -> bool:
        return max(self.sizes) < self.shape.numel()


class PiecewiseOptimizer(torch.optim.Optimizer):
    """DeepSpeed calls `step` once the gradients are reduced and clipped."""

    def __init__(
        self, model: nn.Module, rates: Rates, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__([p for p in model.parameters() if p.requires_grad], {"lr": rates.adamw})
        self.rates, self.device, self.dtype = rates, device, dtype
        self.scale = 1.0  # The schedule's share of the rates.
        self.updates = 0  # Those before the one at hand.
        self.is_finite: Callable[[], Tensor] = lambda: torch.tensor(True, device=device)
        self.pieces: list[Piece] = []

    def adopt(self, pieces: list[Piece]) -> None:
        self.pieces = pieces
        for piece in pieces:
            names = ["momentum"] if self._by_muon(piece) else ["momentum", "variance"]
            piece.moments = {name: torch.zeros_like(piece.weight) for name in names}

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """If the gradient is not finite, nothing changes. The host does not wait to know."""
        self._finite = self.is_finite().to(self.pieces[0].flat.device)
        # ZeRO 3 offers a large model's flat tensors one by one.
        offered = {id(flat) for group in self.param_groups for flat in group["params"]}
        pieces = [piece for piece in self.pieces if id(piece.flat) in offered]
        self._muon([piece for piece in pieces if self._by_muon(piece)])
        rest = [piece for piece in pieces if piece.size and not self._by_muon(piece)]
        self._adamw([p for p in rest if is_hidden_matrix(p.name)], self.rates.weight_decay)
        self._adamw([p for p in rest if not is_hidden_matrix(p.name)], 0.0)

    def _by_muon(self, piece: Piece) -> bool:
        return self.rates.muon is not None and is_hidden_matrix(piece.name)

    def _adamw(self, pieces: list[Piece], weight_decay: float) -> None:
        adamw(
            [piece.weight for piece in pieces],
            [piece.gradient for piece in pieces],
            [piece.moments["momentum"] for piece in pieces],
            [piece.moments["variance"] for piece in pieces],
            [],
            list(self._finite.new_full([len(pieces)], self.updates, dtype=torch.float32)),
            found_inf=(~self._finite).float(),
            fused=True,
            amsgrad=False,
            beta1=min(BETAS[0], momentum_at(self.updates)) if self.rates.muon else BETAS[0],
            beta2=BETAS[1],
            lr=self.rates.adamw * self.scale,
            weight_decay=weight_decay,
            eps=EPSILON,
            maximize=False,
        )

    def _muon(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if piece.size and not piece.is_split:
                self._move(piece, orthogonalise(self._direction(piece).view(piece.shape)).flatten())
        split = iter([piece for piece in pieces if piece.is_split])
        while turn := list(itertools.islice(split, len(pieces[0].sizes) if pieces else 0)):
            self._muon_together(turn)

    def _muon_together(self, pieces: list[Piece]) -> None:
        """Worker r gathers the r-th matrix, orthogonalises it, and hands the slices back."""
        rank, world = dist.get_rank(), dist.get_world_size()
        held = [piece.size for piece in pieces] + [0] * (world - len(pieces))
        gathered = pieces[rank].sizes if rank < len(pieces) else [0] * world
        slices = torch.cat([self._direction(piece) for piece in pieces])
        matrix = slices.new_empty(sum(gathered))
        dist.all_to_all_single(matrix, slices, gathered, held)
        if rank < len(pieces):
            matrix = orthogonalise(matrix.view(pieces[rank].shape)).flatten()
        dist.all_to_all_single(slices, matrix, held, gathered)
        for piece, update in zip(pieces, slices.split(held), strict=False):
            self._move(piece, update)

    def _direction(self, piece: Piece) -> Tensor:
        """Update the momentum, and look ahead along it, as Nesterov does."""
        kept = momentum_at(self.updates)
        gradient, momentum = piece.gradient, piece.moments["momentum"]
        torch.where(self._finite, gradient, momentum, out=gradient)
        return gradient.lerp_(momentum.lerp_(gradient, 1 - kept), kept).to(self.device, self.dtype)

    def _move(self, piece: Piece, update: Tensor) -> None:
        rate, (rows, columns) = self._finite * (self.rates.muon or 0.0) * self.scale, piece.shape
        if self.rates.weight_decay:
            piece.weight.mul_(1 - rate * self.rates.weight_decay)
        piece.weight.addcmul_(update.to(rate.device), rate, value=-(max(1, rows / columns) ** 0.5))


def momentum_at(updates: int) -> float:
    """From 0.8 up to 0.95. Early gradients go stale fast, as the model changes so quickly."""
    return min(0.95, 1 - 30 / max(updates, 150))


def orthogonalise(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix / matrix.norm().clamp(min=1e-20)
    for index, (a, b, c) in enumerate(NEWTON_SCHULZ):
        gram = x.T @ x if tall else x @ x.T
        if index == 0:  # Its norm bounds the singular values more tightly, which saves two steps.
            bound = 1.02 * gram.norm().clamp(min=1e-20)
            gram, x = gram / bound, x * bound.rsqrt()
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.addmm(x, x, factor, beta=a) if tall else torch.addmm(x, factor, x, beta=a)
    return x
