from pathlib import Path

import pytest

from support import run_python, without_gpu

EXAMPLES = Path(__file__).parents[2] / "examples"
EXPERTS = f"{EXAMPLES / 'grouped_experts.py'}:experts_kernel"


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_checks_itself(example):
    ran = run_python(example)
    assert ran.code == 0, ran.err
    assert ran.out.count("is correct") == (3 if example.stem == "llama" else 2)


def test_the_commands_take_a_decorated_kernel(cli):
    variants = cli("expand", EXPERTS, "--json").json
    assert len(variants) == 20
    why = cli("explain", EXPERTS, "--target", "gfx942", "-p", "M=8,N=4096,K=4096", "--json").json
    assert (why["source"], why["winner"] in variants) == ("general", True)
    assert "did you mean 'experts_kernel'" in cli("expand", EXPERTS[:-1]).refused()
    assert "kernelpick tune" in cli("sweep", EXPERTS).refused()
    assert "grouped_experts.py:NAME" in cli("expand", EXAMPLES / "grouped_experts.py").refused()


def test_a_launch_with_no_gpu_says_what_to_do():
    ran = run_python(EXAMPLES / "drop_in.py", env=without_gpu())
    assert "needs a GPU; with none, TRITON_INTERPRET=1" in ran.err.splitlines()[-1]


def test_processes_predict_alike(tmp_path):
    script = f"""
import random, sys
sys.path.insert(0, {str(EXAMPLES)!r})
from grouped_experts import experts_kernel
rng = random.Random(0)
shapes = [[int(2 ** rng.uniform(0, 14)) for _ in range(3)] for _ in range(1000)]
random.Random(sys.argv[1]).shuffle(shapes)
print(sorted((m, n, k, experts_kernel.pick(M=m, N=n, K=k, target="h100").id) for m, n, k in shapes))
"""
    runs = {
        run_python("-c", script, n, env=without_gpu(PYTHONHASHSEED=n, KERNELPICK_CACHE_DIR=f"{tmp_path}/{n}"))
        for n in "012"
    }
    assert [ran.code for ran in runs] == [0]
