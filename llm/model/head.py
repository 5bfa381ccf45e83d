"""The model's two heads. In training, the token head never holds more than a chunk of logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm.model.config import GPTConfig
from llm.model.device import gpu_bytes
from llm.model.layers import Rows

CPU_CHUNK_LOGITS = 1 << 24
GPU_BYTES_PER_LOGIT = (
    128  # Chunks are as large as a card can spare, as each one costs the host time.
)
Term = Callable[[Tensor, slice], Tensor]
"""From the log-probabilities of some rows to the loss of each of those rows."""


@dataclass(frozen=True)
class Softmax:
    """The distribution that a sampler makes of the logits."""

    temperature: float = 1.0
    vocab_size: int | None = None  # Some models have more rows than their tokenizer has ids.


class ScoreHead(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.offset = config.score_offset
        self.weight = nn.Parameter(torch.empty(1, config.width))

    def forward(self, hidden: Tensor) -> Tensor:
        """hidden: [P, width]. Result: fp32 [P]."""
        return (hidden.float() * self.weight.float()).sum(1) + self.offset


class TokenHead(Rows):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__(config.vocab_size, config.width, config.adapter)
        self.pick = pick_targets  # Replaced by its compiled form.

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor | None = None,
        softmax: Softmax | None = None,
        term: Term | None = None,
    ) -> Any:
        """hidden: [P, width]. Result: each target's log-probability, fp32 [P].

        Given a `term`, the sum of the terms comes before that, and only it has a gradient. That
        saves a quarter of the work, as the gradient is known while a chunk's logits are at hand.
        Without `targets`, the result is the logits [P, vocab].
        """
        matrix = self.matrix()
        if targets is None:
            return F.linear(hidden, matrix.to(hidden.dtype))
        softmax = softmax or Softmax()
        hidden = hidden if softmax.temperature == 1 else hidden / softmax.temperature
        if (softmax.vocab_size or len(matrix)) < len(matrix):
            matrix = matrix[: softmax.vocab_size]
        if term and torch.is_grad_enabled():
            return _Summed.apply(hidden, matrix, targets, term, self)
        log_probs = _LogProbs.apply(hidden, matrix, targets, self)
        return (term(log_probs, slice(None)).sum(), log_probs) if term else log_probs

    def sweep(
        self, hidden: Tensor, matrix: Tensor, targets: Tensor, term: Term | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities, and the gradients of the terms' sum for `hidden` and `matrix`."""
        log_probs = hidden.new_empty(len(hidden), dtype=torch.float32)
        hidden_grad, matrix_grad = torch.empty_like(hidden), log_probs.new_empty(0)
        ids, step = len(matrix), chunk_rows(len(matrix), gpu_bytes(hidden.device))
        matrix = matrix.to(hidden.dtype)
        if spare := aligned(ids) - ids:
            matrix = F.pad(matrix, (0, 0, 0, spare))
        for start in range(0, len(hidden) or 1, step):
            rows = slice(start, start + step)
            logits, wanted = hidden[rows] @ matrix.T, targets[rows, None]
            logits[:, ids:] = -torch.inf
            if term is None:
                log_probs[rows] = logits.log_softmax(1, torch.float32).gather(1, wanted)[:, 0]
                continue
            log_probs[rows], errors = self.pick(logits, wanted)
            errors.scatter_(1, wanted, log_probs[rows, None].expm1().to(errors.dtype))
            with torch.enable_grad():
                given = log_probs[rows].detach().requires_grad_()
                slope = -torch.autograd.grad(term(given, rows).sum(), given)[0][:, None]
            hidden_grad[rows] = errors @ matrix * slope
            part = errors.T @ (hidden[rows] * slope).to(hidden.dtype)
            matrix_grad = matrix_grad.add_(part) if start else part.float()
        return log_probs, hidden_grad, matrix_grad[:ids]


def aligned(vocab_size: int) -> int:
    """Rows of logits of an odd length, like GPT-2's, would keep a GPU from its fast kernels."""
    return vocab_size + -vocab_size % 128


def chunk_rows(vocab_size: int, gpu_bytes: int) -> int:
    """A power of two, so that it divides a micro-batch. Fewer than 512 would starve the kernels."""
    logits = gpu_bytes // GPU_BYTES_PER_LOGIT or CPU_CHUNK_LOGITS
    return 1 << max(logits // vocab_size, 512).bit_length() - 1


def pick_targets(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probabilities [P] of the targets [P, 1], and all probabilities [P, vocab]."""
    log_probs = logits.log_softmax(1, torch.float32)
    return log_probs.gather(1, targets)[:, 0], log_probs.exp_().to(logits.dtype)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, matrix: Tensor, targets: Tensor, head: TokenHead
    ) -> Tensor:
        ctx.save_for_backward(hidden, matrix, targets)
        ctx.head = head
        return head.sweep(hidden, matrix, targets, None)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        found = ctx.head.sweep(*ctx.saved_tensors, lambda given, rows: given * upstream[rows])
        return *found[1:], None, None


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, matrix: Tensor, targets: Tensor, term: Term, head: TokenHead
    ) -> tuple[Tensor, Tensor]:
        log_probs, *ctx.gradients = head.sweep(hidden, matrix, targets, term)
        ctx.mark_non_differentiable(log_probs)
        return term(log_probs, slice(None)).sum(), log_probs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # So that autograd may add to them in place.
        return *(gradient.mul_(upstream) for gradient in gradients), None, None, None
