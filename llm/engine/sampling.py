"""From logits to tokens, for a batch in which each request has its own settings."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from llm.engine.request import Choice, Request, Sampling
from llm.model.device import to_device

GROUP = 128  # Neighbouring ids. Working on groups first spares most passes over the vocabulary.
GREEDY_BELOW = 1e-5
IMPOSSIBLE = -1e20


class Drawn:
    """Tokens on the device. Their descriptions travel to the host while it does other work."""

    def __init__(
        self, logits: Tensor, ids: Tensor, logprobs: Tensor, settings: Sequence[Sampling]
    ) -> None:
        """logits: [N, vocab]. ids, logprobs: [N, 1]."""
        self.ids, self._wanted = ids[:, 0], [s.top_logprobs for s in settings]
        parts = [ids, logprobs]
        if most := min(max(self._wanted), logits.shape[1]):
            best = logits.topk(most)
            parts += [best.indices, best.values - logits.gather(1, ids) + logprobs]
        self._parts = [part.to("cpu", non_blocking=True) for part in parts]
        self._arrived = torch.cuda.current_stream().record_event() if ids.is_cuda else None

    def choices(self) -> list[Choice]:
        if self._arrived:
            self._arrived.synchronize()
        rows = zip(self._wanted, *(part.tolist() for part in self._parts), strict=True)
        return [
            Choice(id, logprob, _top(wanted, *best) if wanted else {})
            for wanted, (id,), (logprob,), *best in rows
        ]


def score(logits: Tensor, targets: list[int], settings: Sequence[Sampling]) -> list[Choice]:
    ids = to_device(targets, logits.device)[:, None]
    return Drawn(logits, ids, logits.log_softmax(1).gather(1, ids), settings).choices()


def sample(logits: Tensor, requests: Sequence[Request]) -> Drawn:
    """logits: fp32 [requests, vocab], which are overwritten."""
    settings, device = [request.sampling for request in requests], logits.device
    if spare := -logits.shape[1] % GROUP:
        logits = F.pad(logits, (0, spare), value=-torch.inf)
    for row, request in enumerate(requests):
        if request.guide or request.sampling.adjusts:
            _adjust(logits[row], request)
    greedy = np.array([s.temperature < GREEDY_BELOW for s in settings])
    scales = np.where(greedy, 1, [s.temperature for s in settings]).astype(np.float32)
    if (scales != 1).any():
        logits /= to_device(scales[:, None], device)
    probs = logits.softmax(1)
    groups = probs.view(len(probs), -1, GROUP)

    if any(s.top_k or s.top_p < 1 or s.min_p for s in settings):
        probs *= probs >= _floor(groups, settings)
    ids = _race(groups, requests, greedy)
    return Drawn(logits, ids, probs.gather(1, ids).log(), settings)


def _race(groups: Tensor, requests: Sequence[Request], greedy: np.ndarray) -> Tensor:
    """Race groups of tokens, and then the tokens of the winning group: [N, 1].

    Each request has its own random stream, so the rest of the batch cannot change its draws. A
    race also shrugs off rounding, which would shift every edge of a cumulative distribution.
    """
    rows, count, _ = groups.shape
    noise = np.ones((rows, count + GROUP))  # In fp32, one draw in 8 million is 0, and always wins.
    for row in np.flatnonzero(~greedy).tolist():
        requests[row].random.standard_exponential(out=noise[row])
    times = to_device(noise.astype(np.float32), groups.device)
    strengths = groups.amax(2) if greedy.all() else groups.sum(2)
    if greedy.any() and not greedy.all():
        strengths = groups.amax(2).where(to_device(greedy[:, None], groups.device), strengths)
    group = (strengths / times[:, :count]).argmax(1, keepdim=True)
    members = groups.take_along_dim(group[:, :, None], 1)[:, 0]
    return group * GROUP + (members / times[:, count:]).argmax(1, keepdim=True)


def _adjust(logits: Tensor, request: Request) -> None:
    sampling, device = request.sampling, logits.device

    def add(ids: np.ndarray, amounts: np.ndarray) -> None:
        logits.index_add_(0, to_device(ids, device), to_device(amounts.astype(np.float32), device))

    if sampling.repetition_penalty != 1:
        seen = to_device(np.unique(request.tokens), device)
        logits[seen] *= sampling.repetition_penalty ** -logits[seen].sign()
    if request.chosen and (sampling.presence_penalty or sampling.frequency_penalty):
        ids, counts = np.unique(request.response, return_counts=True)
        add(ids, -sampling.presence_penalty - sampling.frequency_penalty * counts)
    if sampling.logit_bias:
        add(np.array([*sampling.logit_bias]), np.array([*sampling.logit_bias.values()]))
    if request.guide:
        forbidden = to_device(request.guide.forbidden(), device)
        logits[: len(forbidden)].masked_fill_(forbidden, -torch.inf)


def _floor(groups: Tensor, settings: Sequence[Sampling], likely: int = 32) -> Tensor:
    """The least probability that survives top-k, then top-p, then min-p: [N, 1].

    Most nuclei lie within the `likely` best tokens, and those within as many best groups.
    """
    count, vocab = groups.shape[1], groups.shape[1] * GROUP
    limits = np.array([(min(s.top_k or vocab, vocab), s.top_p, s.min_p) for s in settings], "f")
    top_k, top_p, min_p = to_device(limits, groups.device).T[:, :, None]
    open_ended = any(s.top_p < 1 and not 0 < s.top_k < vocab for s in settings)
    if open_ended and not groups.is_cpu:  # Asking a GPU whether fewer were enough would stall it.
        likely = vocab
    likely, candidates = min(max(likely, *(s.top_k for s in settings)), vocab), groups
    if likely < count:
        candidates = groups.take_along_dim(groups.amax(2).topk(likely).indices[:, :, None], 1)
    best = candidates.flatten(1).topk(likely).values
    in_top_k = torch.arange(likely, device=groups.device) < top_k
    mass = torch.where(top_k < vocab, (best * in_top_k).sum(1, keepdim=True), 1)
    in_nucleus = (best.cumsum(1) - best < top_p * mass) | (top_p == 1)
    kept = (in_top_k & in_nucleus).sum(1, keepdim=True).clamp(min=1)
    unbounded = (kept == likely) & (top_k > likely)
    floor = torch.maximum(best.gather(1, kept - 1) * ~unbounded, min_p * best[:, :1])
    may_be_short = open_ended and likely < vocab
    if may_be_short and (rows := (unbounded & (top_p < 1))[:, 0].nonzero()[:, 0].tolist()):
        floor[rows] = _floor(groups[rows], [settings[row] for row in rows], 16 * likely)
    return floor


def _top(wanted: int, ids: list[int], logprobs: list[float]) -> dict[int, float]:
    return {id: p for id, p in zip(ids[:wanted], logprobs, strict=False) if p > IMPOSSIBLE}
