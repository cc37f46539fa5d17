"""The fast layers against the paper's equations, written out for one token and one expert at a time."""

import pytest
import torch
import torch.nn.functional as F
from helpers import relative_error
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from unidense_pl.moe.convert import Affine, convert_attention, convert_mlp
from unidense_pl.moe.experts import Fused, Looped, Masked
from unidense_pl.moe.layers import GEGLU
from unidense_pl.moe.router import Gate, Router, RouterSet, side_by_side

WIDTH, HEADS = 32, 4


@pytest.fixture(params=[Looped, Fused, Masked])
def dispatch(request, monkeypatch):
    monkeypatch.setattr("unidense_pl.moe.layers.best_dispatch", lambda device: request.param)


def build(kind, grouped):
    def dense(inputs, outputs):
        return Affine.of(nn.Linear(inputs, outputs))

    if kind == "attention":
        layer = convert_attention(dense(WIDTH, 3 * WIDTH), dense(WIDTH, WIDTH), HEADS, 3, grouped)
    else:
        activation, hidden = (GEGLU(), 128) if kind == "geglu" else (nn.GELU(), 64)
        layer = convert_mlp(dense(WIDTH, hidden), activation, dense(64, WIDTH), 4, 3, grouped)
    for parameter in layer.parameters():  # identical copies would hide a wrong choice
        parameter.data += 0.1 * torch.randn_like(parameter)
    return layer


def plain_gates(token, gate, router):
    logits = (token + router.shift) @ router.weight
    if gate.groups == 1:  # Eq. 3
        probability = logits.softmax(0)
        return {int(e): gate.experts * probability[e] for e in probability.argsort(descending=True)[: gate.top_k]}
    size = gate.experts // gate.groups
    chosen = [start + int(logits[start : start + size].argmax()) for start in range(0, gate.experts, size)]
    return dict(zip(chosen, gate.top_k * logits[chosen].softmax(0), strict=True))


def plain_expert(kind, layer, expert, token, sequence):
    if kind == "attention":  # Eq. 8 and 9
        head, group = WIDTH // HEADS, expert // (layer.gate.experts // layer.gate.groups)
        keys, values = (part[:, group * head : (group + 1) * head] for part in layer.key_value(sequence).chunk(2, 1))
        query = layer.query.weight[expert] @ token + layer.query.bias[expert]
        return layer.output.weight[expert] @ ((keys @ query / head**0.5).softmax(0) @ values)
    hidden = layer.up.weight[expert] @ token + layer.up.bias[expert]
    hidden = hidden[:16] * F.gelu(hidden[16:]) if kind == "geglu" else F.gelu(hidden)  # Eq. 11
    return layer.down.weight[expert] @ hidden


def plain_layer(kind, layer, x, router):
    outputs = []
    for sequence in x:
        for token in sequence:
            gates = plain_gates(token, layer.gate, router).items()
            outputs.append(layer.bias + sum(g * plain_expert(kind, layer, e, token, sequence) for e, g in gates))
    return torch.stack(outputs).view_as(x)


@pytest.mark.parametrize("kind", ["attention", "geglu", "plain"])
@pytest.mark.parametrize("grouped", [True, False], ids=["G=k", "G=1"])
@pytest.mark.parametrize(("shape", "pull"), [((2, 9), 0.1), ((1, 1), 0.1), ((3, 5), 10)], ids=["", "one", "skewed"])
def test_outputs_and_gradients_match_the_equations(kind, grouped, shape, pull, dispatch):
    layer, x = build(kind, grouped), torch.randn(*shape, WIDTH, requires_grad=True)
    weight = (0.05 * torch.randn(WIDTH, layer.gate.experts)).requires_grad_()
    router = Router(weight, shift=(pull * torch.randn(WIDTH)).requires_grad_())
    (fast, usage), plain = layer(x, router), plain_layer(kind, layer, x, router)

    assert relative_error(fast, plain) < 1e-5
    assert usage.frequency.sum() == pytest.approx(layer.gate.top_k)  # no token is dropped
    if shape != (2, 9):
        assert (usage.frequency == 0).any()
    direction, leaves = torch.randn_like(x), [x, router.weight, router.shift, *layer.parameters()]
    for got, expected in zip(*(torch.autograd.grad(y, leaves, direction) for y in (fast, plain)), strict=True):
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__.endswith("mm"):
            self.dtypes.append(args[0].dtype)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("grouped", [True, False])
def test_tasks_side_by_side_get_what_each_gets_alone(grouped):
    layer, x = build("attention", grouped), torch.randn(6, 9, WIDTH)
    tasks = [[Router(torch.randn(WIDTH, 12))] for _ in range(3)]
    output, usage = layer(x, *side_by_side(tasks))
    for number, (router,) in enumerate(tasks):
        together = output.chunk(3)[number], (usage.probability[number], usage.frequency[number])
        torch.testing.assert_close(together, layer(x.chunk(3)[number], router))


@pytest.mark.parametrize("kind", ["attention", "geglu"])
def test_under_autocast_experts_run_in_bf16_and_routers_choose_as_in_fp32(kind, dispatch):
    layer, x = build(kind, True), torch.randn(2, 50, WIDTH)
    (router,) = RouterSet([layer.gate])()
    exact, exact_usage = layer(x, router)
    with torch.autocast("cpu", torch.bfloat16), Products() as products:
        output, usage = layer(x, router)
    output.sum().backward()  # a gradient of stride 0, which grouped_mm itself refuses

    assert products.dtypes[0] == torch.float32 and set(products.dtypes[1:]) == {torch.bfloat16}  # the router is first
    assert torch.equal(usage.frequency, exact_usage.frequency)
    assert relative_error(output, exact) < 0.02
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("kind", ["attention", "geglu"])
def test_in_bf16_an_empty_expert_gets_a_zero_gradient_and_the_others_the_right_one(device, kind, dispatch):
    layer, x = build(kind, True).to(device), torch.randn(3, 37, WIDTH, device=device)
    router = Router(0.05 * torch.randn(WIDTH, 12, device=device), shift=10 * torch.randn(WIDTH, device=device))
    weight = (layer.output if kind == "attention" else layer.down).weight
    gradients = []
    for enabled in (False, True):
        with torch.autocast(device, torch.bfloat16, enabled=enabled):
            output, usage = layer(x, router)
        gradients += torch.autograd.grad(output.square().sum(), weight)
    assert (usage.frequency == 0).any() and not gradients[1][usage.frequency == 0].any()
    assert relative_error(*gradients) < 0.03


def test_new_routers_spread_tokens_and_are_noisy_only_in_training():
    gate, x = Gate(384, 12, 4, 4), torch.randn(2000, 384)
    routers = RouterSet([gate], noisy=True)
    first, second = (gate(x, *routers()) for _ in range(2))
    assert first.usage.frequency.min() > 0.25
    assert 0.2 < (first.experts == second.experts).float().mean() < 0.9
    assert (first.gates - 1).abs().max() < 0.1
    routers.eval()
    assert torch.equal(gate(x, *routers()).gates, gate(x, *routers()).gates)
