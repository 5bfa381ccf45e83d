"""From logits to tokens, for a batch in which each request has its own settings."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from llm.engine.request import Choice, Request, Sampling

LIKELY_TOKENS = 512  # Most nuclei lie within these, which spares sorting the vocabulary.
GREEDY_BELOW = 1e-5


def sample(logits: Tensor, requests: Sequence[Request]) -> list[Choice]:
    """logits: fp32 [requests, vocab], which are overwritten."""
    settings = [request.sampling for request in requests]
    for row, request in zip(logits, requests, strict=True):
        _adjust(row, request)
    greedy = [s.temperature < GREEDY_BELOW for s in settings]
    scales = [
        1 if is_greedy else s.temperature for s, is_greedy in zip(settings, greedy, strict=True)
    ]
    log_probs = logits.div_(logits.new_tensor(scales)[:, None]).log_softmax(1)
    if all(greedy):
        return describe(log_probs, log_probs.argmax(1), settings)

    probs = log_probs.exp()
    if rows := [i for i, s in enumerate(settings) if s.top_k or s.top_p < 1 or s.min_p]:
        kept = probs[rows]
        probs[rows] = kept.masked_fill_(kept < _floor(kept, [settings[i] for i in rows]), 0)
    ids = _draw(probs, requests)
    if any(greedy):
        ids = torch.where(ids.new_tensor(greedy).bool(), log_probs.argmax(1), ids)
    return describe(log_probs, ids, settings)


def describe(log_probs: Tensor, ids: Tensor, settings: Sequence[Sampling]) -> list[Choice]:
    """log_probs: [N, vocab]. ids: [N]."""
    picked = log_probs.gather(1, ids[:, None])[:, 0].tolist()
    most = min(max(s.top_logprobs for s in settings), log_probs.shape[1])
    if not most:
        return [Choice(*pair) for pair in zip(ids.tolist(), picked, strict=True)]
    values, indices = (part.tolist() for part in log_probs.topk(most))
    return [
        Choice(id, picked[i], dict(zip(indices[i][: s.top_logprobs], values[i], strict=False)))
        for i, (id, s) in enumerate(zip(ids.tolist(), settings, strict=True))
    ]


def _draw(probs: Tensor, requests: Sequence[Request]) -> Tensor:
    """Race groups of tokens, and then the tokens of the winning group: [N].

    Each request has its own random stream, so the rest of the batch cannot change its draws. A
    race also shrugs off rounding, which would shift every edge of a cumulative distribution.
    """
    side = math.isqrt(probs.shape[1] - 1) + 1
    groups = F.pad(probs, (0, side * side - probs.shape[1])).view(-1, side, side)
    noise = np.stack([request.random.standard_exponential((2, side)) for request in requests], 1)
    times = probs.new_tensor(noise).clamp_(min=1e-20)  # [2, N, side]
    group = (groups.sum(2) / times[0]).argmax(1)
    return group * side + (groups[torch.arange(len(group)), group] / times[1]).argmax(1)


def _adjust(logits: Tensor, request: Request) -> None:
    sampling = request.sampling
    if sampling.repetition_penalty != 1:
        seen = list(set(request.tokens))
        logits[seen] *= sampling.repetition_penalty ** -logits[seen].sign()
    if request.chosen and (sampling.presence_penalty or sampling.frequency_penalty):
        ids, counts = torch.tensor(request.response, device=logits.device).unique(
            return_counts=True
        )
        logits[ids] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += logits.new_tensor(list(sampling.logit_bias.values()))


def _floor(probs: Tensor, settings: Sequence[Sampling], likely: int = LIKELY_TOKENS) -> Tensor:
    """The least probability that survives top-k, then top-p, then min-p: [N, 1]."""
    vocab = probs.shape[1]
    limits = [(min(s.top_k or vocab, vocab), s.top_p, s.min_p) for s in settings]
    top_k, top_p, min_p = probs.new_tensor(limits).T[:, :, None]
    likely = min(max(likely, *(s.top_k for s in settings)), vocab)
    best = probs.topk(likely).values
    in_top_k = torch.arange(likely, device=probs.device) < top_k
    mass = torch.where(top_k < vocab, (best * in_top_k).sum(1, keepdim=True), 1)
    in_nucleus = (best.cumsum(1) - best < top_p * mass) | (top_p == 1)
    kept = (in_top_k & in_nucleus).sum(1, keepdim=True).clamp(min=1)
    unbounded = (kept == likely) & (top_k > likely)
    if (unbounded & (top_p < 1)).any():
        return _floor(probs, settings, 16 * likely)
    return torch.maximum(best.gather(1, kept - 1) * ~unbounded, min_p * best[:, :1])
