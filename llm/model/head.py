"""The model's two heads. In training, the token head never holds more than a chunk of logits."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm.model.config import GPTConfig

CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 28}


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


class TokenHead(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.vocab_size, config.width))
        self.pick = pick_targets  # Replaced by its compiled form.

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor | None = None,
        softmax: Softmax | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        """hidden: [P, width]. Result: each target's log-probability, fp32 [P].

        Given `weights` [P], the result is their weighted sum instead. That saves a quarter of
        the work, as the gradient is known while each chunk of logits is still at hand.
        Without `targets`, the result is the logits [P, vocab].
        """
        if targets is None:
            return F.linear(hidden, self.weight.to(hidden.dtype))
        softmax = softmax or Softmax()
        hidden = hidden if softmax.temperature == 1 else hidden / softmax.temperature
        matrix = self.weight if softmax.vocab_size is None else self.weight[: softmax.vocab_size]
        if weights is not None and torch.is_grad_enabled():
            return _WeightedSum.apply(hidden, matrix, targets, weights, self)
        log_probs: Tensor = _LogProbs.apply(hidden, matrix, targets, self)
        return log_probs if weights is None else (log_probs * weights).sum()

    def sweep(
        self, hidden: Tensor, matrix: Tensor, targets: Tensor, upstream: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities, and given their gradient `upstream`, those of hidden and matrix."""
        log_probs = hidden.new_empty(len(hidden), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden)
        matrix_grad = log_probs.new_zeros(() if upstream is None else matrix.shape)
        matrix, step = matrix.to(hidden.dtype), chunk_rows(len(matrix), hidden.device.type)
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            logits = hidden[rows] @ matrix.T  # [rows, vocab]
            if upstream is None:
                log_probs[rows] = logits.log_softmax(1, torch.float32).gather(
                    1, targets[rows, None]
                )[:, 0]
                continue
            log_probs[rows], logits_grad = self.pick(logits, targets[rows], upstream[rows])
            hidden_grad[rows] = logits_grad @ matrix
            matrix_grad += logits_grad.T @ hidden[rows]
        return log_probs, hidden_grad, matrix_grad


def chunk_rows(vocab_size: int, device: str) -> int:
    """A power of two, so that it divides a micro-batch. Fewer than 512 would starve the kernels."""
    return max(512, 1 << (CHUNK_LOGITS[device] // vocab_size).bit_length() - 1)


def pick_targets(logits: Tensor, targets: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    """The targets' log-probabilities [P], and the gradient of the logits [P, vocab]."""
    log_probs = logits.log_softmax(1, torch.float32)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    gradient = (is_target.float() - log_probs.exp()) * upstream[:, None]
    return log_probs.gather(1, targets[:, None])[:, 0], gradient.to(logits.dtype)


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
        return *ctx.head.sweep(*ctx.saved_tensors, upstream)[1:], None, None


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, matrix: Tensor, targets: Tensor, weights: Tensor, head: TokenHead
    ) -> Tensor:
        log_probs, *gradients = head.sweep(hidden, matrix, targets, weights)
        ctx.save_for_backward(*gradients)
        return (log_probs * weights).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * upstream for gradient in ctx.saved_tensors), None, None, None
