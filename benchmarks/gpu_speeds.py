"""Training, decoding and PPO, without DeepSpeed. Utilisation is of the nominal peak."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.bare import BareLearner, random_model, random_windows, seconds
from benchmarks.gpu_checks import CONFIG, gpu_engine
from llm.data.sequences import Sequence, annotate
from llm.engine.request import Request, Sampling
from llm.model.config import GPTConfig, preset
from llm.model.device import card_limits, local_device, peak_flops
from llm.model.hf_config import to_hf
from llm.model.memory import cache_bytes_per_token, count_parameters, flops_per_token
from llm.rl.advantages import estimate_advantages, token_rewards, whiten
from llm.rl.losses import policy_objective, value_objective
from llm.train.forward import Frozen
from llm.train.objectives import NEXT_TOKEN

CUDA = torch.cuda.is_available()
DTYPE = torch.bfloat16 if CUDA else torch.float32
MICRO_BATCHES = 4  # A step.
Result = dict[str, Any]


def cases(tiny: bool) -> dict[str, Callable[[], Result]]:
    if tiny:
        small = replace(CONFIG, context=32, layers=1)
        return {
            "train": partial(train, small, 2),
            "decode": partial(decode, small, [1, 2], 3),
            "ppo": partial(ppo, small, 4, 2),
        }
    gpt2, large = preset("gpt2-124m", 50_257), preset("1b", 65_536)
    return {
        "train gpt2-124m": partial(train, gpt2, 64),
        "train 1b": partial(train, large, 8),
        "decode 1b": partial(decode, large, [1, 32, 256], 256),
        "ppo 124m": partial(ppo, preset("124m", 50_304), 256, 128),
    }


def train(config: GPTConfig, rows: int) -> Result:
    """Both sides keep fp32 weights, and take AdamW steps over the same micro-batches."""
    length = config.context
    tokens, windows = (
        MICRO_BATCHES * rows * length,
        random_windows(config, MICRO_BATCHES * rows, length),
    )
    step = partial(
        BareLearner(random_model(config), DTYPE, CUDA).step, windows, NEXT_TOKEN, rows * length
    )
    ours = tokens / _steady(step)
    del step
    model, ids = _peer(config, torch.float32), torch.randint(config.vocab_size, (rows, length))
    compiled = torch.compile(model.train(), disable=not CUDA)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def peer_step() -> None:
        for _ in range(MICRO_BATCHES):
            batch = ids.to(local_device(), non_blocking=True)
            with torch.autocast(local_device().type, torch.bfloat16, enabled=CUDA):
                loss = compiled(batch, labels=batch, use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    theirs, peak = tokens / _steady(peer_step), peak_flops(local_device(), DTYPE)
    utilisation = ours * flops_per_token(config, length) / peak
    return {
        "tokens_per_second": ours,
        "utilisation": utilisation,
        "peer": theirs,
        "ratio": ours / theirs,
    }


def decode(config: GPTConfig, batches: list[int], most: int) -> Result:
    """The largest batch also runs with ragged lengths of up to `most`, in and out."""
    model, dice, result = random_model(config), np.random.default_rng(0), Result()
    engine = gpu_engine(
        model, DTYPE, max_batch=max(batches), cache_tokens=max(batches) * (2 * most + 16)
    )

    def write(sizes: np.ndarray) -> None:
        prompts = (dice.integers(config.vocab_size, size=n).tolist() for n in sizes[0])
        list(
            engine.run(
                Request(p, Sampling(max_tokens=int(n)))
                for p, n in zip(prompts, sizes[1], strict=True)
            )
        )

    for batch in batches:
        sizes = np.array([[2] * batch, [most] * batch])
        result[f"tokens_per_second_{batch}"] = batch * most / _steady(partial(write, sizes), 1)
    if limits := card_limits(local_device()):
        read = 2 * (count_parameters(config) - config.vocab_size * config.width * (not config.tied))
        read += cache_bytes_per_token(config, 2) * most // 2
        result["share_of_bandwidth"] = result["tokens_per_second_1"] * read / limits.bandwidth

    sizes = dice.integers(most // 16 + 1, most + 1, (2, max(batches)))
    ours, peer = _steady(partial(write, sizes), 1), _peer(config, DTYPE).eval()
    mask = torch.tensor(np.arange(most)[::-1] < sizes[0, :, None], device=local_device()).long()
    options = {
        "attention_mask": mask,
        "do_sample": True,
        "top_k": 0,
        "pad_token_id": 0,
        "eos_token_id": None,
    }
    peer.generate(mask, max_new_tokens=2, **options)
    theirs = seconds(lambda: peer.generate(mask, max_new_tokens=int(sizes[1].max()), **options))
    return result | {"ragged_tokens_per_second": sizes[1].sum() / ours, "ratio": theirs / ours}


def ppo(config: GPTConfig, episodes: int, length: int) -> Result:
    """The seconds of each phase, in the second iteration."""
    model, scorer = random_model(config), random_model(replace(config, scores=True))
    policy, critic = (BareLearner(m, DTYPE, CUDA, ragged=True) for m in (model, scorer))
    engine = gpu_engine(model, DTYPE, max_batch=episodes, cache_tokens=episodes * (2 * length + 16))
    reference, judge, dice = Frozen(model, DTYPE), Frozen(scorer, DTYPE), np.random.default_rng(0)
    budget, lengths, state = 1 << 15, np.full(episodes, length), Result()

    def rollout() -> None:
        prompts = dice.integers(config.vocab_size, size=(episodes, length)).tolist()
        state["requests"] = list(
            engine.run(Request(p, Sampling(max_tokens=length)) for p in prompts)
        )
        engine.give_up_cache()

    def reward() -> None:
        state["scores"] = judge.measure(
            [(Sequence.scored(r.tokens),) for r in state["requests"]], budget
        )

    def review() -> None:
        examples = [(Sequence.continuing(r.prompt, r.response),) for r in state["requests"]]
        own, start, values = (m.measure(examples, budget) for m in (policy, reference, critic))
        rewards = token_rewards(state["scores"], own - start, lengths, 0.05)
        advantages = estimate_advantages(rewards, values, lengths, 1.0, 0.95)
        notes = {"advantage": whiten(advantages), "return": values + advantages}
        state["examples"] = annotate(examples, log_prob=own, value=values, **notes)

    def learn() -> None:
        for part in [*range(4)] * 2:
            policy.step(state["examples"][part::4], policy_objective(0.2, 0.2, 0), budget)
            critic.step(state["examples"][part::4], value_objective(0.2), budget)

    def sync() -> None:
        engine.load_weights((name, p.detach()) for name, p in policy.gpt.named_parameters())

    phases = (rollout, reward, review, learn, sync)
    return {phase.__name__: seconds(phase) for phase in phases * 2}


def _peer(config: GPTConfig, dtype: torch.dtype) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    no_dropout: dict[str, Any] = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    with local_device():
        hf = AutoConfig.for_model(**to_hf(config) | no_dropout)
        return AutoModelForCausalLM.from_config(hf, dtype=dtype)


def _steady(work: Callable[[], object], runs: int = 3) -> float:
    """The median time, after one run in which it compiles."""
    return float(np.median([seconds(work) for _ in range(1 + runs)][1:]))
