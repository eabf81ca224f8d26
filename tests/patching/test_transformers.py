"""Patched transformers models with random weights, against the unpatched ones and a float32 reference."""

import copy
import io
from collections import Counter

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import kernelpick as kp
from support import operations_in

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::kernelpick.KernelpickWarning")

ON_GPU = torch.cuda.is_available()
FLOOR = 1e-3  # of the reference's largest value
DTYPE, WIDTH, HEAD, LENGTH = (torch.bfloat16, 256, 64, 75) if ON_GPU else (torch.float16, 32, 16, 6)
NORMS = {"llama": 3, "qwen3": 5, "gemma": 0}  # Gemma's adds 1 to its weight


def cases(interpreted):
    """Every family on a GPU, and these anywhere."""
    marks = {each: pytest.mark.gpu if ON_GPU or each not in interpreted else () for each in NORMS}
    return pytest.mark.parametrize("family", [pytest.param(each, marks=marks[each]) for each in NORMS])


def build(family, device, dtype=DTYPE, **settings):
    """The patched model and the unpatched one, which share a config, and the reference."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": WIDTH, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": HEAD}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": WIDTH**-0.5}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | tokens | settings)
    torch.manual_seed(0)
    own = transformers.AutoModelForCausalLM.from_config(config).eval()
    for each in own.parameters():
        noise = torch.randn_like(each) / 4 if each.dim() == 1 else 0
        each.data = (each.data + noise).to(device, dtype)
    own.to(device)
    patched = copy.deepcopy(own, {id(own.config): own.config})
    patched.report = kp.patch_model(patched)
    return patched, own, copy.deepcopy(own).float()


def batch(device, padded=True):
    ids = torch.randint(2, WIDTH, (2, LENGTH), generator=torch.Generator().manual_seed(0)).to(device)
    mask = torch.ones_like(ids)
    mask[0, : LENGTH // 3 * padded] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_correct(run, models):
    """Returns the operations that the patched model ran."""
    with operations_in() as ran:
        found = run(models[0])
    with operations_in() as by_others:
        theirs, exact = map(run, models[1:])
    assert not by_others
    for name, wanted in exact.items():
        ours, allowed = ((each[name] - wanted).abs().max() for each in (found, theirs))
        assert found[name].dtype == theirs[name].dtype
        assert ours <= 2 * allowed + FLOOR * wanted.abs().max(), name
    return ran


def of_one_pass(family):
    return +Counter(linear=8, attention=1, rms_norm=NORMS[family])


def logits(model, inputs):
    with torch.no_grad():
        return {"logits": model(**inputs).logits[inputs["attention_mask"].bool()]}


def gradients(model, inputs):
    seen = inputs["attention_mask"].bool()
    out = model(**inputs, use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(
        out[seen].float(), inputs["input_ids"][seen].flip(0), reduction="sum"
    )
    names, leaves = zip(*model.named_parameters(), strict=True)
    found = zip(names, torch.autograd.grad(loss, leaves), strict=True)
    return {"logits": out[seen]} | {name.removeprefix("_orig_mod."): each for name, each in found}


@pytest.fixture(autouse=True)
def _warns_anew(monkeypatch):
    monkeypatch.setattr("kernelpick.variants.errors._warned", set())


@pytest.fixture(autouse=True)
def _without_cudnn():
    """It builds a plan for each new shape, which takes longer than a test."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


@cases(NORMS)
def test_logits_of_a_left_padded_batch(family, device):
    models = build(family, device)
    assert assert_correct(lambda each: logits(each, batch(device)), models) == of_one_pass(family)
    assert Counter(models[0].report.taken.values()) == of_one_pass(family)
    assert len(models[0].report.left) == (0 if NORMS[family] else 3)


@pytest.mark.gpu
def test_a_sliding_window_and_checkpointed_layers(device):
    def run(model):
        model.train().gradient_checkpointing_enable()
        return gradients(model, batch(device))

    models = build("gemma3_text", device, sliding_window=LENGTH // 2)
    assert assert_correct(run, models)["attention"] == 2


@cases(["qwen3"])
@pytest.mark.parametrize("padded", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_gradients(family, device, padded):
    ran = assert_correct(lambda each: gradients(each.train(), batch(device, padded)), build(family, device))
    assert ran["linear"] == 3 * of_one_pass(family)["linear"] and ran["attention_backward"] == 1


@cases(["qwen3"])
@pytest.mark.parametrize("weights", [torch.float32, pytest.param(DTYPE, marks=pytest.mark.gpu)], ids=str)
def test_autocast(family, device, weights):
    def run(model):
        with torch.autocast(device.type, DTYPE, enabled=model is not models[2]):
            return (gradients if ON_GPU else logits)(model, batch(device, padded=False))

    models = build(family, device, weights)
    assert assert_correct(run, models) >= of_one_pass(family)


@cases(["llama"])
@pytest.mark.parametrize("padded", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_the_static_cache(family, device, padded):
    def run(model):
        cache = transformers.StaticCache(config=model.config, max_cache_len=LENGTH + 5)
        ids, mask = batch(device, padded).values()
        with torch.no_grad():
            return {
                end: model(ids[:, start:end], mask[:, :end], past_key_values=cache).logits[:, -1]
                for start, end in [(0, LENGTH - 1), (LENGTH - 1, LENGTH)]
            }

    assert assert_correct(run, build(family, device))["attention"] == 2


@cases(["llama"])
def test_torch_compile_takes_one_graph(family, device):
    torch.compiler.reset()
    patched, *others = build(family, device)
    backend = "inductor" if ON_GPU and family == "llama" else "aot_eager"
    compiled = torch.compile(patched, fullgraph=True, backend=backend)
    run = gradients if ON_GPU else logits
    ran = assert_correct(lambda each: run(each, batch(device)), [compiled, *others])
    assert ran.keys() >= of_one_pass(family).keys()


def test_export_records_the_operations(device):
    with torch.no_grad():
        graph = torch.export.export(build("llama", device)[0], (), batch(device) | {"use_cache": False}).graph
    names = (str(node.target).split(".") for node in graph.nodes)
    assert Counter(name[1] for name in names if name[0] == "kernelpick") == of_one_pass("llama")


def test_a_copy_generates_and_what_is_saved_is_unchanged(device, tmp_path):
    patched, own, exact = build("llama", device)
    for name, model in {"patched": patched, "own": own}.items():
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "own").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()
    torch.save(copy.deepcopy(patched), stored := io.BytesIO())
    loaded = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)

    def run(model):
        how = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        steps = model.generate(**batch(device), **how, prefix_allowed_tokens_fn=lambda *_: [7]).logits
        return dict(enumerate(steps))

    assert assert_correct(run, [loaded, own, exact]) == of_one_pass("llama") + of_one_pass("llama")


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("llama", {"attention_dropout": 0.5}, "dropout"),
        ("llama", {"attn_implementation": "eager"}, '"eager"'),
        ("gemma2", {"attn_logit_softcapping": 1.0}, "soft cap"),
    ],
)
def test_attention_that_is_left_is_reported_and_is_pytorchs(family, settings, words, device):
    def run(model):
        torch.manual_seed(0)
        return logits(model.train(), batch(device))["logits"]

    _, own, _ = build(family, device, **settings)
    name = "model.layers.0.self_attn"
    assert words in kp.patch_model(copy.deepcopy(own)).left[name]
    layer = (patched := copy.deepcopy(own)).get_submodule(name)
    for each in layer.children():
        each.forward = each.forward  # so that only attention itself is patched
    kp.patch_model(layer)
    assert torch.equal(run(patched), run(own))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda q: {"position_bias": q[..., :3]}, "position bias"),
        (lambda q: {"scaling": torch.tensor(0.3)}, "scale that is a tensor"),
        (lambda q: {"not_yet_invented": 1}, "the argument not_yet_invented"),
        (lambda q: {"value": q[..., :8]}, "head sizes differ"),
        (lambda q: {"attention_mask": q[..., :3].clone().requires_grad_()}, "needs a gradient"),
    ],
)
def test_an_argument_that_we_cannot_follow_leaves_the_call_with_a_warning(change, words, device):
    layers = [each.model.layers[0].self_attn for each in build("llama", device, num_key_value_heads=4)[:2]]
    q = torch.randn(1, 4, 3, HEAD, device=device, dtype=DTYPE)
    call, attend = (
        {"query": q, "key": q, "value": q, "attention_mask": None},
        transformers.AttentionInterface()["sdpa"],
    )
    with pytest.warns(kp.KernelpickWarning, match=words):
        assert torch.equal(*(attend(each, **call | change(q))[0] for each in layers))
