from collections import defaultdict
from dataclasses import replace

import pytest

import kernelpick as kp
from kernelpick.runtime.models import model_paths, open_model
from kernelpick.tuning.harness.host import Host
from kernelpick.tuning.sweep.space import EngineSpace
from kernelpick.variants.target import find_target


@pytest.mark.parametrize("target", ["h100", "sm_80", "mi300x"])
@pytest.mark.parametrize(
    ("engine", "compiled_in"),
    [
        ("gemm", ["dtype", "bias"]),
        ("attention", ["dtype", "head_size", "block_table", "packed"]),
        ("mla_decode", ["dtype", "latent", "page_size"]),
        ("rms_norm", ["dtype", "residual"]),
    ],
)
def test_a_family_agrees_in_what_its_binaries_are_compiled_for(engine, compiled_in, target):
    spec = kp.engine(engine)._spec
    space = EngineSpace(spec, Host(spec).problems(150, 0), find_target(target))
    kinds = defaultdict(set)
    for problem, family in zip(space.problems, space.classes, strict=True):
        kinds[family].add(tuple(problem[name] for name in compiled_in))
    assert {len(each) for each in kinds.values()} == {1}
    assert len(kinds) < 75


def test_the_favourites_are_the_shortlist_and_the_small_templates_that_it_lacks(monkeypatch):
    spec, target = kp.engine("gemm")._spec, find_target("h100")
    space, (path,) = EngineSpace(spec, Host(spec).problems(1, 0), target), model_paths(spec, "sm_90")
    model = open_model(spec, path, "sm_90")
    known = [each.row for each in model.variants if each.template.name == "tma"]
    model.model = replace(model.model, shortlist=tuple(known), facts={})
    monkeypatch.setattr("kernelpick.tuning.sweep.space.load_models", lambda *_: {path: model})
    found = [space.find(each) for each in space.favourites()]
    assert [each.row for each in found if each.template.name == "tma"] == known
    small = {"tma_split", "persistent", "padded", "warp-specialised"}
    assert {each.template.name for each in found[:5]} == {"tma", *small}
    assert "tiled" not in {each.template.name for each in found}


@pytest.mark.parametrize(("name", "size"), [("moe", "tokens"), ("scaled_gemm", "m")])
def test_the_drawn_problems_reach_a_full_batch(name, size):
    drawn = [each.values[size] for each in Host(kp.engine(name)._spec).problems(500, 0)]
    assert (min(drawn), max(drawn)) == (1, 16384)
