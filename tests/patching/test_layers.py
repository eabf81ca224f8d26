"""What `patch_model` takes and leaves in a model of plain torch layers."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import kernelpick as kp
from kernelpick.patching import calls
from support import operations_in

pytestmark = pytest.mark.filterwarnings("error::kernelpick.KernelpickWarning")


def unit(x, eps, axes=-1):
    return x.float() * torch.rsqrt(x.float().square().mean(axes, keepdim=True) + eps)


class Scale(nn.Module):
    """Its name says nothing."""

    def __init__(self, formula="plain"):
        super().__init__()
        self.formula, self.rate, self.tiny = formula, 0.5, 1e-5
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x, gate=None):
        out = FORMULAS[self.formula](self, x)
        return out if gate is None else out * gate


class MyRMSNorm(Scale):
    pass


FORMULAS = {
    "plain": lambda m, x: m.weight * unit(x, m.tiny).to(x.dtype),
    "rounds last": lambda m, x: (m.weight * unit(x, m.tiny)).to(x.dtype),
    "offset": lambda m, x: (1 + m.weight) * unit(x, m.tiny),
    "centred": lambda m, x: m.weight * unit(x - x.mean(-1, keepdim=True), m.tiny),
    "eps outside": lambda m, x: m.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + m.tiny),
    "other eps": lambda m, x: m.weight * unit(x, 2 * m.tiny),
    "clamped": lambda m, x: m.weight * unit(x.clamp(-1e4, 1e4), m.tiny),
    "second axis": lambda m, x: m.weight * unit(x, m.tiny, 1),
    "dropout": lambda m, x: nn.functional.dropout(m.weight * unit(x, m.tiny), m.rate, m.training),
    "detached": lambda m, x: m.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + m.tiny).detach(),
    "frozen": lambda m, x: m.weight.detach() * unit(x, m.tiny),
    "two results": lambda m, x: (m.weight * unit(x, m.tiny), x),
}


@pytest.fixture(autouse=True)
def _warns_anew(monkeypatch):
    monkeypatch.setattr("kernelpick.variants.errors._warned", set())


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 16, generator=torch.Generator().manual_seed(0)).to(device, torch.float16)


@pytest.mark.parametrize("formula", list(FORMULAS)[2:])
def test_a_norm_with_another_formula_is_left_whatever_its_name(formula):
    report = kp.patch_model(nn.Sequential(MyRMSNorm(formula).eval()))
    assert not report.taken and "a norm that is not" in report.left["0"]


@pytest.mark.parametrize("formula", list(FORMULAS)[:2])
@pytest.mark.parametrize("weight", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_norm_keeps_its_dtype_and_follows_its_eps(x, formula, weight, autocast):
    own = Scale(formula).to(x.device, weight)
    patched = copy.deepcopy(own)
    assert kp.patch_model(patched).taken == {"": "rms_norm"}
    own.tiny = patched.tiny = 3.0
    with torch.autocast(x.device.type, torch.float16, enabled=autocast), operations_in() as ran:
        torch.testing.assert_close(patched(x), own(x), atol=2e-3, rtol=2e-3)
    assert ran == {"rms_norm": 1}


def test_a_norm_that_autocast_may_cast_is_left_under_it(x):
    kp.patch_model(norm := nn.RMSNorm(16, 1e-6).to(x))
    with operations_in() as ran:
        norm(x)
        with (
            torch.autocast(x.device.type, torch.float16),
            pytest.warns(kp.KernelpickWarning, match="autocast"),
        ):
            norm(x)
    assert ran == {"rms_norm": 1}


@pytest.mark.gpu
def test_inference_under_autocast_casts_a_weight_once(x):
    kp.patch_model(layer := nn.Linear(16, 16, bias=False).to(x.device))
    with torch.autocast("cuda", torch.float16), torch.no_grad():
        wanted = nn.functional.linear(x, layer.weight)
        layer.weight.data.zero_()  # which the kept copy does not see
        torch.testing.assert_close(layer(x), wanted)


def test_a_layer_with_a_forward_of_its_own_is_left(x):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    wrapped, weighted = nn.Linear(16, 16), nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))
    wrapped.forward = torch.neg
    report = kp.patch_model(nn.Sequential(Doubled(16, 16), wrapped, weighted, nn.LayerNorm(16), nn.GELU()))
    assert not report.taken and report.left.keys() >= {"0", "1", "2", "3"} and "4" not in report.left


def test_a_lazy_layer_is_taken_once_it_has_run(x):
    layer = nn.LazyLinear(16, device=x.device, dtype=x.dtype)
    assert "lazy" in kp.patch_model(layer).left[""]
    layer(x)
    assert kp.patch_model(layer).taken == {"": "linear"}


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return 2 * result if func is nn.functional.linear else result

    def call(self, layer, x):
        with self:
            return layer(x)


def with_one_weight(norm, x):
    return torch.func.functional_call(norm, {"weight": norm.weight[:1]}, x)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model, x: model(TwoTensor(x, x)).a, "subclass TwoTensor"),
        (lambda model, x: model[0](torch.nested.nested_tensor([x[0], x[1, :2]]))[1], "nested"),
        (lambda model, x: torch.vmap(model)(x), "torch.func"),
        (lambda model, x: model[1](x, gate=x), "other arguments"),
        (lambda model, x: model.double()(x.double()), "float64"),
        (lambda model, x: Doubling().call(model[0], x), "function mode Doubling"),
        (lambda model, x: with_one_weight(model[1], x), "broadcast"),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_call_that_the_report_did_not_foresee_is_pytorchs_with_a_warning(x, call, words):
    own = nn.Sequential(nn.Linear(16, 16), Scale()).to(x)
    assert not kp.patch_model(patched := copy.deepcopy(own)).left
    with pytest.warns(kp.KernelpickWarning, match=words):
        assert torch.equal(call(patched, x), call(own, x))


def test_a_default_device_is_no_reason_to_leave_a_call(x):
    kp.patch_model(layer := nn.Linear(16, 16).to(x))
    with x.device, operations_in() as ran:
        layer(x)
    assert ran == {"linear": 1}


def test_what_the_report_names_needs_no_warning(monkeypatch):
    monkeypatch.setattr(calls, "interpreting", lambda: False)
    model, x = nn.Sequential(nn.Linear(16, 16), Scale()), torch.ones(2, 16)
    wanted = model(x)
    assert str(kp.patch_model(model)).splitlines() == [
        "kp.ops.linear takes 1 layer (0)",
        "kp.ops.rms_norm takes 1 layer (1)",
        "PyTorch keeps calls with torch.float32, outside autocast: 1 layer (0)",
        "PyTorch keeps calls with tensors that are not on a GPU: 1 layer (1)",
    ]
    assert torch.equal(model(x), wanted)


def test_patching_changes_no_state_and_holds_no_reference(x):
    with torch.device("meta"), torch.inference_mode():
        assert len(kp.patch_model(nn.Sequential(nn.Linear(16, 16), Scale())).taken) == 2
    model = nn.Sequential(nn.Linear(16, 16), Scale()).to(x)
    text, random, first = repr(model), torch.get_rng_state(), kp.patch_model(model)
    assert (repr(model), kp.patch_model(model)) == (text, first) and torch.equal(
        random, torch.get_rng_state()
    )
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        twin[1].weight.data.zero_()
        with operations_in() as ran:
            assert not twin(x).any()
        assert ran == {"linear": 1, "rms_norm": 1} and model[1].weight.all()
    gc.disable()
    try:
        weight = weakref.ref(model[0].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_only_a_module_is_taken():
    with pytest.raises(kp.InputError, match="not str"):
        kp.patch_model("meta-llama/Meta-Llama-3-8B")
