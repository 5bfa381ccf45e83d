"""Any layout gives plain PyTorch's update on one big batch, and resumes from any other."""

import errno
import gc
import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch

from llm.data.sequences import Sequence
from llm.errors import UserError
from llm.hardware import Hardware
from llm.model.memory import Sharding, state_bytes
from llm.model.stored import Model
from llm.storage import Location
from llm.train.checkpoint import Checkpoints, list_checkpoints
from llm.train.forward import Frozen
from llm.train.learner import Learner
from llm.train.objectives import NEXT_TOKEN, PREFERENCE
from llm.train.optimizer import BETAS, EPSILON, Rates, momentum_at, orthogonalise
from llm.train.plan import Plan
from llm.workers import Workers
from tests.helpers import CONFIG, CPU, outputs_of

MOMENTUM = momentum_at(0)
ADAMW, MUON, CLIP = Rates(1e-3, None, 0.1), Rates(1e-3, 0.02, 0.1), 0.5


def batch(step, sizes=(90, 3, 41, 2, 17, 60, 5)):
    """Very unequal lengths, with only some tokens supervised."""
    dice = np.random.default_rng(step)
    return [(Sequence.predicting(dice.integers(400, size=n), dice.random(n) < 0.7),) for n in sizes]


def learner_for(model, group, zero, rates=MUON, tokens=64, dtype=torch.float32, **options):
    hardware = Hardware(False, 1, 1 << 32, dtype, False)
    sharding = Sharding(group.size, zero, options.get("offload", False))
    plan = Plan(
        Workers(2, 2, False, 1),
        hardware,
        sharding,
        options.get("recompute", False),
        tokens,
        False,
        True,
    )
    learner = Learner(model, plan, rates, CLIP, group)
    learner.start_afresh()
    return learner


def share(examples, group):
    """The first worker gets most, so that the other has to run fillers."""
    return examples[:-2] if group.rank == 0 else examples[-2:]


def weights_of(learner):
    return {piece.name: learner.zero.gather(piece.name) for piece in learner.optimizer.pieces}


def plain_training(model, rates, steps):
    """Each sequence alone, torch's cross-entropy and AdamW, and Muon on whole matrices."""
    gpt = model.build(CPU, torch.float32).requires_grad_()
    matrices = [p for p in gpt.blocks.parameters() if p.ndim == 2]
    groups = [{"params": set(gpt.parameters()) - set(matrices), "weight_decay": 0}]
    groups = [groups[0] | {"params": list(groups[0]["params"])}]
    groups += [] if rates.muon else [{"params": matrices}]
    betas = (MOMENTUM, BETAS[1]) if rates.muon else BETAS
    adamw = torch.optim.AdamW(groups, rates.adamw, betas, EPSILON, rates.weight_decay)
    momenta, history = [torch.zeros_like(matrix) for matrix in matrices], []
    for step in range(steps):
        logits = torch.cat([outputs_of(gpt, s.tokens)[s.picks] for (s,) in batch(step)])
        targets = torch.tensor(np.concatenate([s.targets for (s,) in batch(step)])).long()
        loss = torch.nn.functional.cross_entropy(logits, targets)
        gpt.zero_grad()
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(gpt.parameters(), CLIP).item()))
        if step == 0:
            gradients = {name: p.grad.clone() for name, p in gpt.named_parameters()}
        adamw.step()
        for matrix, momentum in zip(matrices if rates.muon else [], momenta, strict=False):
            momentum.mul_(MOMENTUM).add_(matrix.grad)
            update = orthogonalise(matrix.grad + MOMENTUM * momentum)
            rate = rates.muon * max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
            matrix.data.mul_(1 - rates.muon * rates.weight_decay).sub_(rate * update)
    return history, gradients, {name: p.detach() for name, p in gpt.named_parameters()}


@pytest.mark.parametrize("rates", [ADAMW, MUON], ids=["adamw", "muon"])
@pytest.mark.parametrize(
    ("zero", "options"),
    [
        (0, {"tokens": 4096}),
        (0, {}),
        (1, {}),
        (2, {"tokens": 20}),
        (2, {"offload": True}),
        (3, {}),
        (3, {"offload": True, "recompute": True}),
    ],
    ids=str,
)
def test_any_layout_gives_the_plain_update(on_workers, model, zero, options, rates):
    def train(group):
        learner, history = learner_for(model, group, zero, rates, **options), []
        for step in range(3):
            metrics = learner.step(share(batch(step), group), NEXT_TOKEN, 1.0)
            history.append((metrics["loss"], metrics["grad_norm"]))
            if step == 0:  # The momentum is now a known share of the gradient.
                scale = 1 - (MOMENTUM if rates.muon else BETAS[0])
                spans = [
                    (p.name, p.start, p.moments["momentum"] / scale)
                    for p in learner.optimizer.pieces
                ]
        return history, spans, weights_of(learner)

    expected_history, gradients, expected_weights = plain_training(model, rates, steps=3)
    for history, spans, weights in on_workers(train):
        np.testing.assert_allclose(history, expected_history, atol=1e-4)
        torch.testing.assert_close(weights, expected_weights, atol=1e-4, rtol=0)
        for name, start, span in spans:
            expected = gradients[name].flatten()[start : start + len(span)]
            torch.testing.assert_close(span, expected, atol=1e-6, rtol=1e-4)


def test_orthogonalising_keeps_the_singular_vectors_and_levels_the_values():
    for shape in [(64, 192), (192, 64)]:
        matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e-4
        u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
        core = u.T @ orthogonalise(matrix) @ vh.T
        assert 0.6 < core.diag().min() < core.diag().max() < 1.4
        assert (core - core.diag().diag()).abs().max() < 1e-3


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_bf16_adds_up_many_micro_batches_in_fp32(on_workers, model, zero):
    def norms(group):
        def norm(copies):
            learner = learner_for(model, group, zero, tokens=8, dtype=torch.bfloat16)
            return learner.step(batch(0, [9]) * copies, NEXT_TOKEN, 1.0)["grad_norm"]

        return norm(1), norm(100)

    one, many = on_workers(norms)[0]
    assert many == pytest.approx(one, rel=0.005)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_a_step_that_is_not_finite_on_one_worker_changes_nothing(on_workers, model, zero, dtype):
    def train(group):
        def run(spoil):
            learner = learner_for(model, group, zero, dtype=dtype)
            if spoil:
                examples = [(s.noting(weight=math.inf if group.rank else 1),) for (s,) in batch(9)]
                assert math.isnan(learner.step(examples, NEXT_TOKEN, 1.0)["grad_norm"])
            assert learner.step(share(batch(0), group), NEXT_TOKEN, 1.0)["grad_norm"] > 0
            return weights_of(learner)

        return run(spoil=True), run(spoil=False)

    for after_spoiled, clean in on_workers(train):
        torch.testing.assert_close(after_spoiled, clean, atol=0, rtol=0)


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_nothing_to_learn_on_a_worker_or_in_a_step_stays_finite(on_workers, scorer, zero):
    def train(group):
        learner = learner_for(scorer, group, zero)
        pair = tuple(Sequence.scored([5, rank]).noting(rank=rank, length=2) for rank in (0, 1))
        lone = learner.step([pair] * group.rank, PREFERENCE, 1.0)
        return lone, learner.step([], PREFERENCE, 1.0), weights_of(learner)

    gpt = scorer.build(CPU, torch.float32)
    margin = outputs_of(gpt, [5, 0])[-1] - outputs_of(gpt, [5, 1])[-1]
    for lone, empty, weights in on_workers(train):
        assert lone["loss"] == pytest.approx(math.log1p(math.exp(-margin)), abs=1e-5)
        assert empty["loss"] == 0
        assert all(weight.isfinite().all() for weight in weights.values())


def test_a_checkpoint_resumes_at_any_stage_and_is_a_model(on_workers, model, tmp_path):
    out = Location.of(tmp_path)

    def train(group):
        losses = []
        for zero in (2, 0, 3, 1, 2):
            learner = learner_for(model, group, zero)
            checkpoints = Checkpoints(out, {"model": learner}, keep=2)
            step = (checkpoints.restore(print) or {"step": 0})["step"]
            losses.append(learner.step(share(batch(step), group), NEXT_TOKEN, 1.0)["loss"])
            checkpoints.save({"step": step + 1}, pinned=step == 1)
            checkpoints.wait()
        return losses

    history, _, weights = plain_training(model, MUON, steps=5)
    np.testing.assert_allclose(on_workers(train)[0], [loss for loss, _ in history], atol=1e-4)
    assert list(list_checkpoints(out)) == [2, 4, 5]
    stored = Model.open(str(list_checkpoints(out)[5]))
    torch.testing.assert_close({n: stored.weights(n) for n in weights}, weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("damage", ["flipped", "missing", "unfinished", "cut", "hollow"])
def test_a_damaged_checkpoint_is_passed_over(on_workers, model, tmp_path, damage):
    def checkpoints(group):
        return Checkpoints(Location.of(tmp_path), {"model": learner_for(model, group, 2)}, keep=2)

    def save(group):
        saver = checkpoints(group)
        for step in (1, 2):
            saver.save({"step": step})
        saver.wait()

    def restore(group):
        warnings = []
        return checkpoints(group).restore(warnings.append), len(warnings)

    on_workers(save)
    folder = tmp_path / "checkpoints" / "step-2"
    file = folder / "rank-1-0.safetensors"
    {
        "flipped": lambda: file.write_bytes(file.read_bytes()[:-1] + b"\x01"),
        "missing": file.unlink,
        "unfinished": (folder / "manifest.json").unlink,
        "cut": lambda: (folder / "manifest.json").write_text("{"),
        "hollow": lambda: (folder / "manifest.json").write_text('{"format": 1, "files": [0]}'),
    }[damage]()
    assert on_workers(restore) == [({"step": 1}, damage != "unfinished")] * 2


def test_a_damaged_checkpoint_is_no_model(on_workers, model, tmp_path):
    def save(group):
        learners = {"model": learner_for(model, group, 2)}
        Checkpoints(Location.of(tmp_path), learners, keep=1).save({"step": 1}, wait=True)

    on_workers(save)
    file = tmp_path / "checkpoints/step-1/rank-0-0.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    tensors["model/embed.weight/weight"][7] += 1
    file.write_bytes(safetensors.torch.save(tensors))
    with pytest.raises(UserError, match=r"rank-0-0\.safetensors has changed"):
        Model.open(str(file.parent)).build(torch.device("cpu"), torch.float32)


def test_a_full_disk_on_one_worker_stops_all_and_spares_the_last_checkpoint(
    on_workers, model, tmp_path
):
    def save(group):
        saver = Checkpoints(Location.of(tmp_path), {"model": learner_for(model, group, 2)}, keep=1)
        saver.save({"step": 1})
        saver.wait()
        full = OSError(errno.ENOSPC, "No space left on device") if group.rank else None
        with mock.patch("os.fsync", side_effect=full), pytest.raises(UserError, match="No space"):
            saver.save({"step": 2})
            saver.wait()
        return saver.restore(print)

    assert on_workers(save) == [{"step": 1}] * 2
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["step-1"]


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_a_workers_state_is_what_the_formula_says(on_workers, tokenizer, zero):
    config = replace(CONFIG, width=256, mlp_width=1024, layers=8)
    model = Model.new(config, tokenizer, seed=0)

    def measure(group):
        def held():
            gc.collect()
            tensors = [o for o in gc.get_objects() if issubclass(type(o), torch.Tensor)]
            tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
            return {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}

        before, sizes = held(), []
        with mock.patch("llm.train.zero.BUCKET_ELEMENTS", 1 << 14):
            learner = learner_for(model, group, zero, dtype=torch.bfloat16)
        step = learner.zero.step

        def measure_and_step():  # The gradients are whole just before it.
            sizes.append(sum(s.nbytes() for at, s in held().items() if at not in before))
            step()

        learner.zero.step = measure_and_step
        for index in range(2):
            learner.step(batch(index, [9]), NEXT_TOKEN, 1.0)
        return sizes[-1]

    expected = sum(state_bytes(config, Sharding(2, zero), itemsize=2, muon=True).values())
    for measured in on_workers(measure):
        assert measured == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("zero", "dtype"), [(0, "float32"), (2, "float32"), (3, "float32"), (0, "bfloat16")]
)
def test_lora_learns_beside_its_base_and_merges_to_the_same_model(
    on_workers, model_folder, tmp_path, zero, dtype
):
    base, out, examples = Model.open(model_folder), Location.of(tmp_path), batch(0)

    def train(group):
        adapted = base.with_adapter(rank=4, seed=0)
        learner = learner_for(
            adapted, group, zero, Rates(0.01, None, 0), dtype=getattr(torch, dtype)
        )
        before = learner.read(examples)
        for _ in range(5):
            learner.step(share(examples, group), NEXT_TOKEN, 1.0)
        Checkpoints(out, {"model": learner}, keep=1).save({"step": 1}, wait=True)
        return before, learner.read_unadapted(examples), learner.read(examples)

    before, unadapted, after = on_workers(train)[0]
    merged, tolerance = (
        Model.open(str(list_checkpoints(out)[1])),
        1e-4 if dtype == "float32" else 0.1,
    )
    np.testing.assert_array_equal(unadapted, before)
    np.testing.assert_allclose(
        Frozen(base, torch.float32).measure(examples, 300), before, atol=tolerance
    )
    np.testing.assert_allclose(
        Frozen(merged, torch.float32).measure(examples, 300), after, atol=tolerance
    )
    assert after.mean() > before.mean() + 0.2
    changed = (merged.weights("embed.weight") != base.weights("embed.weight")).any(1)
    assert changed.nonzero().flatten().tolist() == list(range(7)), "only control tokens' rows"
