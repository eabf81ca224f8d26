import ast
import importlib
import json
import runpy
import sys
import textwrap
from types import SimpleNamespace

import pytest

import kernelpick as kp
from kernelpick.decorated.space import Space
from kernelpick.jit.backend import lower
from kernelpick.jit.fingerprint import _canonical, fingerprint
from kernelpick.jit.imports import normalised
from kernelpick.jit.triton_backend.user_kernels import name_of
from kernelpick.runtime import rejections
from kernelpick.runtime.models import installed_path, origin_of, source_digests, staleness
from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.errors import InputError
from kernelpick.variants.target import find_target
from support import HELPERS, KERNELS, write_toy

GFX942 = find_target("gfx942")
# Each defines `f`, whose result depends on the 3.
ROUTES = {
    "inner import": "def f():\n    from inner import g\n    return g()",
    "wraps": """
        def twice(g):
            @functools.wraps(g)
            def wrapper(): return g() * 3
            return wrapper
        @twice
        def f(): return 1""",
    "a library's wrapper": "N = 3\n@contextlib.contextmanager\ndef f(): yield N",
    "bound method": "class C:\n    def g(self): return self.n\nc = C(); c.n = 3; f = c.g",
    "object with fn": "class C:\n    def __call__(self): return self.fn(3)\nf = C(); f.fn = abs",
    "operator": "class C:\n    def __mul__(self, n): return n * 3\ndef f(): return C() * 2",
    "namespace": "def g(): return 3\nn = types.SimpleNamespace(g=g)\ndef f(): return n.g()",
    "named tuple": "class T(typing.NamedTuple):\n    n: int\n    def g(self): return 3\nf = T(1)",
    "inherited slot": "class A: __slots__ = ('a',)\nclass B(A): __slots__ = ('b',)\nf = B(); f.a = 3",
    "attribute": "def g(): pass\ng.n = 3\ndef f(): return g.n",
    "array": "A = numpy.zeros(5000); A[2000] = 3\ndef f(): return A[2000]",
    "generated": "exec('def f(): return (lambda: 3)()')",
    "one of two lambdas": "f = (lambda: 1, lambda: 2)[3 % 5 > 0]",
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module that can be imported afresh."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = set()

    def write(name, text):
        names.add(name)
        sys.modules.pop(name, None)
        (tmp_path / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        return tmp_path / f"{name}.py"

    yield write
    for name in names:
        sys.modules.pop(name, None)


def request_of(folder):
    engine = load_engine(folder)
    return lower(engine, engine.expand({})[0], engine.signature.problem({"n": 64}), GFX942).steps[0].request


def with_outside_helper(folder, line="import outside as helpers"):
    return write_toy(folder, kernels=KERNELS.replace("from . import helpers", line))


@pytest.mark.parametrize("route", ROUTES)
def test_an_edit_changes_the_digest_however_it_is_reached(write, route):
    def digest(number):
        write("inner", f"def g(): return {number}")
        text = "import contextlib, functools, numpy, types, typing\n" + textwrap.dedent(ROUTES[route])
        write("outside", text.replace("3", number))
        return fingerprint(importlib.import_module("outside").f)

    assert digest("3") == digest("3") != digest("15")


@pytest.mark.parametrize("decorator", ["", "@JITFunction", "@triton.constexpr_function"])
def test_the_digest_is_of_the_loaded_code_and_not_of_its_file(write, decorator):
    text = f"import triton\nfrom triton import JITFunction\n{decorator}\ndef f(x): return x * 2"
    write("outside", text)
    old = importlib.import_module("outside").f
    before = fingerprint(old)
    write("outside", text.replace("2", "30"))
    assert fingerprint(old) != fingerprint(importlib.import_module("outside").f) != before


def test_an_edited_helper_outside_the_folder_needs_a_reload_and_then_gives_a_new_binary(
    write, tmp_path, compiler
):
    file, folder = write("outside", HELPERS), with_outside_helper(tmp_path / "toy")
    old = compiler.get(request_of(folder), GFX942).binary
    file.write_text(HELPERS.replace("(2)", "(30)"))
    with pytest.raises(InputError, match="changed after it was imported; reload outside"):
        request_of(folder)
    importlib.reload(sys.modules["outside"])
    assert compiler.get(request_of(folder), GFX942).binary.code != old.code


@pytest.mark.parametrize(
    "line",
    [
        "import outside as helpers",
        "from outside import *",
        "import sys; sys.path.append(str(Path(__file__).parents[1] / 'lib')); import far as helpers",
    ],
)
def test_a_model_is_stale_after_an_edit_to_what_the_kernels_reach_and_no_other(write, tmp_path, line):
    (tmp_path / "lib").mkdir()
    write("lib/far", "from deep import times")
    write("outside", "from deep import times\nimport deep as helpers, unused")
    write("deep", HELPERS)
    write("unused", "")
    spec = load_engine(with_outside_helper(tmp_path / "toy", line))
    model, digests = SimpleNamespace(origin=origin_of(spec, "sm_90", "a GPU", {})), source_digests(spec)
    write("unused", "N = 1")
    write("toy/benchmark", "N = 1")
    assert (staleness(spec, model), source_digests(spec)) == (None, digests)
    write("deep", HELPERS.replace("(2)", "(3)"))
    assert "source has changed" in staleness(spec, model)
    assert not {*source_digests(spec)} & {*digests}
    assert not {"outside", "deep"} & {*sys.modules}


def test_a_string_within_an_f_string_has_one_digest_on_every_python(tmp_path):
    (file := tmp_path / "rules.py").write_text(
        """RULES = f"{SIZE.format('up')!r:>9} > 1", f"{SIZE} > 1"  # both"""
    )
    assert normalised(file) == b"RULES = (<f-string>((SIZE.format('up'), 114, f'>9'), ' > 1'), f'{SIZE} > 1')"


def test_the_empty_parts_that_some_pythons_add_to_an_f_string_leave_a_fingerprint_alone():
    tree = ast.parse('f"{size:{width}}"', mode="eval")
    before = _canonical(tree)
    tree.body.values[0].format_spec.values.append(ast.Constant(""))
    assert _canonical(tree) == before != _canonical(ast.parse('f"{size:{width}d}"', mode="eval"))


def test_what_release_0_1_measured_beside_an_unrelated_file_still_holds(tmp_path):
    (write_toy(tmp_path) / "benchmark.py").write_text("N = 1")
    spec, theirs = load_engine(tmp_path), "817ca417dcfd473c"
    assert staleness(spec, SimpleNamespace(origin={"kernels": theirs})) is None
    assert theirs in source_digests(spec)


def test_a_rejection_that_other_source_ended_still_binds_its_own(tmp_path):
    spec = load_engine(write_toy(tmp_path))
    variant = spec.expand({})[0]
    rejections.store(spec, "gfx942", rejections.Check(source_digests(spec)[0], [(variant.row, "wrong")], []))
    rejections.store(spec, "gfx942", rejections.Check("a sibling", [], [variant.row]))
    assert rejections.read_rejections(spec, "gfx942", lambda: ["a sibling"]) == []
    assert [each.id for each in kp.engine(tmp_path)._resolver(GFX942).rejected] == [variant.id]


def test_engines_follow_tritons_settings(tmp_path, monkeypatch):
    usual = json.loads(request_of(write_toy(tmp_path)).spec)["options"]
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    monkeypatch.setattr("triton.knobs.compilation.instrumentation_mode", "iisan")
    changed = {"enable_fp_fusion": False, "instrumentation_mode": "iisan"}
    assert usual == {"enable_fp_fusion": True, "num_warps": 1}
    assert json.loads(request_of(tmp_path).spec)["options"] == usual | changed


@pytest.mark.parametrize("file", ["/ipykernel_7/1234.py", "<ipython-input-3-abc>"])
def test_a_notebooks_kernel_has_one_name_in_every_cell(file):
    scope = {"__name__": "__main__"}
    exec(compile("def add(): pass", file, "exec"), scope)
    assert name_of(scope["add"]) == "__main__:add"


def test_a_script_in_a_package_is_tuned_under_its_imported_name(write, tmp_path, monkeypatch):
    (tmp_path / "pkg").mkdir()
    write("pkg/__init__", "")
    function = runpy.run_path(str(write("pkg/train", "def add(B): pass")), run_name="__main__")["add"]

    def name():
        return Space(function, {"B": [1]}, None).spec.name

    assert name() == "train:add"
    with monkeypatch.context() as patch:
        patch.setattr("kernelpick.settings.tuning", lambda: True)
        assert name() == "pkg.train:add"
    installed_path("pkg.train:add", "sm_90").mkdir(parents=True)
    assert name() == "pkg.train:add"
