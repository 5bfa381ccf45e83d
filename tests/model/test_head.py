import pytest
import torch

from llm.model import head
from llm.model.head import Softmax, TokenHead
from tests.helpers import CONFIG


@pytest.mark.parametrize("summed", [False, True])
def test_chunks_give_the_plain_values_and_gradients(summed, monkeypatch):
    monkeypatch.setattr(head, "chunk_rows", lambda *_: 7)
    torch.manual_seed(0)
    module, hidden = TokenHead(CONFIG), torch.randn(30, CONFIG.width, requires_grad=True)
    torch.nn.init.normal_(module.weight, std=0.3)
    targets, weights, softmax = torch.randint(390, (30,)), torch.randn(30), Softmax(0.7, 390)

    plain = (hidden @ module.weight[:390].T / 0.7).log_softmax(1)[range(30), targets] @ weights
    ours = (
        module(hidden, targets, softmax, lambda given, rows: given * weights[rows])[0]
        if summed
        else module(hidden, targets, softmax) @ weights
    )
    torch.testing.assert_close(ours, plain)
    inputs = [hidden, module.weight]
    torch.testing.assert_close(
        torch.autograd.grad(3 * ours, inputs),
        torch.autograd.grad(3 * plain, inputs),
        atol=1e-4,
        rtol=0,
    )
