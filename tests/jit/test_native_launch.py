"""Our C launcher beside Triton's own, in the stand-in drivers. See `native_launches.py`."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import cuda_stand_in
import hip_stand_in
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import kernelpick as kp
from kernelpick.jit.worker import Worker

SHARED = [
    "equal_keys_mean_equal_binaries",
    "every_type_of_argument",
    "grids",
    "errors_are_tritons",
    "tensors_without_memory",
    "a_warm_call_runs_no_python_and_leaks_nothing",
    "hooks_and_edits_are_noticed",
    "patched_kernels",
    "operations",
    "a_warm_engine_refuses_what_a_cold_one_does",
]
CUDA = [
    "attributes_descriptors_and_scratch",
    "plans_with_descriptors",
    "a_call_is_described_as_in_python",
    "many_new_shapes",
    "a_new_thread_gets_a_context",
    "defaults_and_edited_arguments",
    "what_only_tritons_run_sees",
    "a_newer_triton_makes_the_keys",
    "without_a_c_compiler",
    "gluon_kernels",
    "warm_patched_layers",
]


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    started = {}

    def worker(vendor):
        if vendor not in started:
            folder = tmp_path_factory.mktemp(vendor)
            if vendor == "cuda":
                env = cuda_stand_in.environment(folder)
            else:
                env = {"TRITON_LIBHIP_PATH": str(hip_stand_in.build(folder))}
            own = {
                "TRITON_CACHE_DIR": str(folder / "triton"),
                "KERNELPICK_MODE": "predict",
                "STAND_IN": vendor,
            }
            path = os.pathsep.join(filter(None, sys.path))
            started[vendor] = Worker(env | own | {"TRITON_INTERPRET": "0", "PYTHONPATH": path})
        return started[vendor]

    yield worker
    for each in started.values():
        each.close()


@pytest.mark.parametrize(
    ("vendor", "scene"), [*(("cuda", each) for each in SHARED + CUDA), *(("hip", each) for each in SHARED)]
)
def test_the_driver_is_given_what_triton_gives_it(workers, vendor, scene):
    if failure := workers(vendor).call("native_launches:failure_of", scene, timeout=600):
        pytest.fail(failure, pytrace=False)


@triton.jit
def copy_rows(source, out, factor, rows, BLOCK: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    block = source.load([tl.program_id(0) * BLOCK, 0])
    tl.store(out + row * 64 + tl.arange(0, 64), block * factor, row < rows)


@pytest.mark.gpu
def test_warm_launches_on_a_new_thread_a_side_stream_and_in_a_graph(device):
    kernel = kp.autotune([triton.Config({"BLOCK": 16})], key=[])(copy_rows)
    weight = torch.eye(64, dtype=torch.float16, device=device)

    def both(x):
        out = torch.empty_like(x)
        kernel[lambda meta: (triton.cdiv(40, meta["BLOCK"]),)](
            TensorDescriptor.from_tensor(x, [16, 64]), out, 2.0, 40
        )
        return kp.ops.linear(out, weight)

    x = [torch.randint(9, (40, 64), device=device).half() for _ in range(4)]
    results = [both(x[0]), ThreadPoolExecutor(1).submit(both, x[1]).result()]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        results.append(both(x[2]))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results.append(both(x[3]))
    x[3] += 1
    graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(result, 2 * each) for result, each in zip(results, x, strict=True))
