"""What the interpreter never does: the short way to launch, and compiling at a first call."""

import pytest

from kernelpick.decorated.runner import MOST_REMEMBERED
from kernelpick.jit.worker import Worker


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    worker = Worker({"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))})
    yield worker
    worker.close()


@pytest.fixture
def scene(worker):
    return lambda name: worker.call(f"recording_driver:{name}", timeout=300)


def test_a_warm_launch_is_exact_about_specialisation_device_and_stream(scene):
    same, binaries, through_triton = scene("warm_launches_match_tritons")
    assert same == (True,) * 20
    assert (binaries, through_triton) == (20, 10)  # only the second device's first calls


def test_profilers_hooks_and_edited_globals_are_noticed(scene):
    hook, error = scene("hooks_and_edited_globals_are_noticed")
    assert hook == "hook"
    assert "SCALE has changed" in error


def test_ten_thousand_lengths_need_few_binaries_and_bounded_memory(scene):
    launches, binaries, remembered = scene("many_lengths")
    assert (launches, remembered) == (10_000, MOST_REMEMBERED)
    assert binaries <= 4


def test_sixteen_cold_threads_each_read_their_own_config(scene):
    assert scene("threads_read_their_own_configs") == (64, 4096) * 8


def test_a_first_call_compiles_in_forks_and_a_crash_or_a_hang_costs_one_config(worker, tmp_path):
    crashes, hangs, is_refused = 32, 16, 8
    seen = worker.call(
        "first_calls:first_call", [crashes, hangs, is_refused, 64, 128], str(tmp_path), timeout=200
    )
    assert (seen["picks"], seen["on_own_tensor"], seen["hooked"]) == ((128, 128), 2, (True, True))
    # Only Triton's own error is met again in the program. At the second key, nothing that was lost is tried.
    assert sorted(seen["compiles"]) == sorted(
        [*(f"{block} False" for block in (crashes, hangs, 64, 128)), *["8 False", "8 True"] * 2]
    )
    (warning,) = seen["warnings"]
    assert "the compiler crashed (Segmentation fault)" in warning


@pytest.mark.parametrize(("distributed", "calls"), [(False, 5), (True, 2)])
def test_a_timer_that_wraps_tritons_wraps_ours_and_sees_every_trial(worker, distributed, calls):
    seen = worker.call("first_calls:wrapped_timer", distributed, timeout=200)
    assert seen == (512, pytest.approx(2 * 0.068), calls, 1)


def test_a_first_call_compiles_and_times_a_gluon_template(worker):
    assert worker.call("gluon_templates:first_calls", timeout=200) == (256, 2, 1)
