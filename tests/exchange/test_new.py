import runpy
import tomllib

import pytest
import torch

import kernelpick as kp


@pytest.fixture
def folder(cli, tmp_path):
    assert cli("new", tmp_path / "mine").code == 0
    return tmp_path / "mine"


def test_it_validates_and_expands(cli, folder):
    assert cli("validate", folder).code == 0
    assert cli("expand", folder, "--count").out == "11\n"
    assert kp.engine(folder).name == "local:mine"


@pytest.mark.parametrize(("target", "suffix"), [("gfx942", ".hsaco"), ("sm_90", ".cubin")])
def test_it_compiles(cli, folder, tmp_path, target, suffix):
    ran = cli(
        "compile", folder, "--target", target, "-p", "n=4096,dtype=bf16", "-o", tmp_path / "o", "--json"
    )
    assert [file[-6:] for file in ran.json["files"]] == [suffix]


def test_every_variant_is_right_and_a_strided_tensor_is_refused(folder, device):
    engine = kp.engine(folder)
    gate, up = torch.randn(2, 4100, device=device)
    for variant in engine.variants():
        engine.configure(variant=variant)
        torch.testing.assert_close(engine(gate, up), torch.nn.functional.silu(gate) * up)
    with pytest.raises(kp.NoVariantError, match="every tensor is contiguous"):
        engine(gate[::2], up[::2])


def test_two_engines_share_no_id(cli, folder, tmp_path):
    cli("new", tmp_path / "other", "--name", "acme:glu")
    first, second = kp.engine(folder), kp.engine(tmp_path / "other")
    assert second.name == "acme:glu"
    assert set(first.variants()).isdisjoint(second.variants())


def test_it_fills_an_empty_folder_and_no_other(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("new", ".").code == 0
    (tmp_path / "kernels.py").write_text("mine")
    for path in (".", "kernels.py", "kernels.py/below"):
        assert path in cli("new", path).refused()
    assert (tmp_path / "kernels.py").read_text() == "mine"
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("name", ["glu", 'a:b", "host": "x', "kernelpick:gemm", "a:b\n"])
def test_a_bad_name_is_refused(cli, tmp_path, name):
    assert "--name" in cli("new", tmp_path / "x", "--name", name).refused()
    assert not (tmp_path / "x").exists()


def test_a_folder_with_a_shipped_name_is_not_passed_over_in_silence(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kernelpick.runtime.registry._by_shipped_name", {})
    cli("new", "rms_norm")
    with pytest.warns(kp.KernelpickWarning, match=r"write \./rms_norm"):
        assert kp.engine("rms_norm").name == "kernelpick:rms_norm"


@pytest.fixture
def package(cli, tmp_path):
    ran = cli("new", tmp_path / "sums", "--form", "function", "--name", "acme:col-sums")
    assert (ran.code, sorted(each.name for each in (tmp_path / "sums").iterdir())) == (
        0,
        ["pyproject.toml", "src"],
    )
    return tmp_path / "sums/src/acme_col_sums/__init__.py"


def test_the_function_comes_first_and_every_variant_is_right(cli, package, tmp_path, device):
    assert cli("new", tmp_path / "json").out.startswith("Wrote a function template, in the package my_json_k")
    assert tomllib.loads((tmp_path / "sums/pyproject.toml").read_text())["project"]["name"] == "acme_col_sums"
    sums, x = runpy.run_path(package)["column_sums"], torch.randn(260, 40, device=device)
    variants = kp.rank(sums, None, (x,))
    assert {each.metadata["PARTS"] for each in variants} == {1, 8, 64}
    for variant in variants:
        torch.testing.assert_close(sums.using(variant)(x), x.sum(0), atol=1e-4, rtol=1e-4)


def test_validate_reads_a_function_without_running_it(cli, package, folder):
    name, text = f"{package}:column_sums", package.read_text()
    assert [len(cli("validate", folder, "--json").json[each]) for each in ("engines", "functions")] == [1, 1]
    assert cli("validate", name).out == f"{name}: 9 variants\nNo faults in 1 template.\n"
    package.write_text(f"{text}\nraise SystemExit(3)")
    for path in (package, package.parents[2]):
        assert cli("validate", path, "--json").json["functions"] == [{"name": name, "variants": 9}]
    package.write_text(text.replace("[1, 8, 64]", "sorted({1, 8})"))
    assert f"name it as {name}" in cli("validate", package).out


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('{"PARTS"', '{"PART"', "no parameter 'PART'"),
        ("<= x_0", "<= y_0", "y_0"),
        ("PARTS == 1 or PARTS * ROWS <= x_0", "PARTS > 64", "leave no variant"),
        ("constraints=", "constrains=", "constrains"),
        ("    return out", "  return out", "cannot be read"),
    ],
)
def test_validate_names_a_functions_fault(cli, package, old, new, words):
    package.write_text(package.read_text().replace(old, new))
    said = cli("validate", package.parents[2]).refused()
    assert words in said and said.startswith(f"error: {package}")
