import pytest

from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.errors import InputError
from kernelpick.variants.target import find_target
from support import id_of, launch, write_toy

BLOCK = {"name": "block", "type": "int", "enum": [32, 64, 128]}
WARPS = {"name": "num_warps", "type": "int", "default_value": 1}


@pytest.fixture
def expand(tmp_path):
    def run(declared=(BLOCK, WARPS), target=None, **ukd):
        folder = write_toy(tmp_path, kmd={"fields": list(declared)}, ukd=ukd)
        return load_engine(folder).expand(find_target(target).env if target else {})

    return run


def points(catalog):
    return [tuple(variant.metadata.values()) for variant in catalog]


def ids(catalog):
    return {(each.metadata["block"], each.metadata["num_warps"]): each.id for each in catalog}


def test_the_documented_id(tmp_path):
    template = "0b9d5c14-7e62-4a3f-b8c0-51f4a6d2e987"
    fields = [{"name": "dtype", "type": "string"}, {"name": "block_n", "type": "int", "enum": [32]}, WARPS]
    folder = write_toy(
        tmp_path,
        kmd={"fields": fields},
        ukd={"id": template, "metadata": {"dtype": "bf16"}},
        kdp={"kernelDescriptors": [template]},
        umd={"criteria": "block_n > 0"},
        udd={"launches": [launch(grid={"x": 1}, constants={})]},
    )
    assert [each.id for each in load_engine(folder).expand({})] == ["40a88150-9882-5483-91ce-5ff6b8def357"]


def test_enums_are_crossed(expand):
    assert points(expand(enum={"num_warps": [1, 2]})) == [(b, w) for b in (32, 64, 128) for w in (1, 2)]


def test_precedence_is_entry_metadata_enum_then_the_fields_own(expand):
    catalog = expand(
        metadata={"num_warps": 2},
        enum={"block": [64], "num_warps": [4]},
        grid_variants=[{}, {"block": 128, "num_warps": 8}],
    )
    assert points(catalog) == [(64, 2), (128, 8)]


def test_fields_names_the_enums_that_are_taken(expand):
    fields = [BLOCK, WARPS | {"enum": [1, 2]}]
    assert len(expand(fields)) == 6
    assert points(expand(fields, fields=["block"])) == [(32, 1), (64, 1), (128, 1)]


def test_a_point_reached_twice_counts_once(expand):
    assert points(expand(grid_variants=[{"block": 64}, {}, {"block": 64}])) == [(64, 1), (32, 1), (128, 1)]


def test_constraints_may_read_the_target(expand):
    constraints = ["block < 128", "block >= device.warp_size"]
    assert points(expand(constraints=constraints, target="gfx942")) == [(64, 1)]
    assert points(expand(constraints=constraints, target="sm_90")) == [(32, 1), (64, 1)]
    assert points(expand(constraints=constraints)) == [(32, 1), (64, 1)]


def test_a_plain_kernel_keeps_its_own_id(expand):
    assert [each.id for each in expand(metadata={"block": 64})] == [id_of("ukd")]


def test_ids_survive_reordering_growth_and_a_defaulted_field(expand):
    before = ids(expand(enum={"num_warps": [1, 2]}))
    fields = [
        {"name": "new", "type": "float", "default_value": 1},
        WARPS,
        BLOCK | {"enum": [256, 128, 64, 32]},
    ]
    after = ids(expand(fields, enum={"num_warps": [4, 2, 1]}))
    assert len(set(after.values())) == 12
    assert before.items() <= after.items()


def test_values_are_normalised_before_hashing(expand):
    fields = [BLOCK, WARPS, {"name": "ratio", "type": "float"}]
    assert ids(expand(fields, metadata={"ratio": 2})) == ids(expand(fields, metadata={"ratio": 2.0}))


def test_null_needs_a_nullable_field(expand):
    assert points(
        expand([BLOCK, WARPS | {"nullable": True}], enum={"block": [32], "num_warps": [None, 2]})
    ) == [(32, None), (32, 2)]
    with pytest.raises(InputError, match="num_warps is None"):
        expand(enum={"num_warps": [None]})


def test_a_space_too_large_to_list_can_still_be_asked(tmp_path):
    fields = [BLOCK, WARPS, *({"name": f"f{i}", "type": "int", "enum": list(range(10))} for i in range(12))]
    engine = load_engine(write_toy(tmp_path, kmd={"fields": fields}, ukd={"constraints": ["f0 != 3"]}))
    with pytest.raises(InputError, match="cannot list 3,000,000,000,000 variants"):
        engine.expand({})
    point = {"block": 64} | {f"f{i}": 7 for i in range(12)}
    assert engine.find(point, {}).metadata["num_warps"] == 1
    assert engine.find(point | {"f0": 3}, {}) is None
    assert engine.find(point | {"f1": 10}, {}) is None


def test_a_variant_prints_only_what_its_template_chooses(expand):
    assert [str(each) for each in expand(enum={"block": [32]})] == ["block=32"]
    varied = expand(enum={"block": [32], "num_warps": [1, 2]})
    assert [str(each) for each in varied] == ["block=32 num_warps=1", "block=32 num_warps=2"]
    assert str(expand(metadata={"num_warps": 2})[0]) == "block=32 num_warps=2"
    (plain,) = expand([WARPS, BLOCK | {"default_value": 32}], fields=[])
    assert (str(plain), plain.to_json()["metadata"]) == ("toy", {"num_warps": 1, "block": 32})
