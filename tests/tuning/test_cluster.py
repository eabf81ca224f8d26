import http.client
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

import kernelpick as kp
from kernelpick.jit import compiler
from kernelpick.jit.backend import lower
from kernelpick.jit.worker import Worker
from kernelpick.tuning.harness import cluster, device_worker, trial
from kernelpick.tuning.harness.device_worker import Job
from kernelpick.variants.errors import InputError
from kernelpick.variants.target import find_target
from support import write_toy


def test_a_local_cluster_admits_only_its_owner(monkeypatch):
    distributed = pytest.importorskip("distributed")
    pytest.importorskip("cryptography")
    monkeypatch.setattr(cluster, "first_device", lambda: {"target": {"arch": "sm_90"}, "sweeps_on": [0]})
    with cluster._local_cluster() as own:
        address, options = own.scheduler_address, {"timeout": 2, "set_as_default": False}
        with pytest.raises((OSError, distributed.comm.core.FatalCommClosedError)):
            distributed.Client(address, security=distributed.Security.temporary(), **options)
        with distributed.Client(address, security=own.security, set_as_default=False) as client:
            client.wait_for_workers(1)
            ((worker, port),) = client.run(lambda dask_worker: dask_worker.http_server.port).items()
        assert address.startswith("tls://127.0.0.1:")
        assert worker.startswith("tls://127.0.0.1:")
        for each in (port, own.scheduler.http_server.port):
            link = http.client.HTTPConnection("127.0.0.1", each)
            link.request("GET", "/health")
            assert link.getresponse().status == 404
            link.close()


@pytest.mark.parametrize("lead", [-3600, 3600])
def test_a_deadline_is_read_on_the_workers_own_clock(monkeypatch, lead):
    device = {"target": {}, "versions": {}}
    worker = SimpleNamespace(device=device, measure=lambda job, binaries: job.deadline)
    monkeypatch.setattr(cluster, "_device_worker", lambda sweep: worker)
    job = Job("engine", 0, {}, [], [], 1, 20, 1, deadline=130)
    for waited in (0, 20):
        monkeypatch.setattr(cluster, "time", SimpleNamespace(monotonic=lambda now=100 + waited: now + lead))
        assert cluster._measure(f"sweep {lead}", 100, job, device, []) == 130 + lead


RADEON, RYZEN, PARTITION = ("Radeon RX 9070 XT", 32), ("Radeon Graphics", 1), ("Instinct MI300X", 38)


@pytest.mark.parametrize(
    ("gpus", "taken"),
    [
        ([(RADEON, "a"), (RYZEN, "XX"), (RADEON, "b")], ["a", "b"]),
        ([(PARTITION, uuid) for uuid in "aaaabbbb"], ["a", "b"]),
        ([(PARTITION, uuid) for uuid in "abcd"], ["a", "b", "c", "d"]),
    ],
    ids=["beside an iGPU", "partitions with one UUID", "partitions with their own"],
)
def test_a_sweep_takes_the_gpus_like_the_first_and_each_uuid_once(tmp_path, monkeypatch, gpus, taken):
    found = [SimpleNamespace(name=name, multi_processor_count=count, uuid=id) for (name, count), id in gpus]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(found))
    monkeypatch.setattr(torch.cuda, "get_device_properties", found.__getitem__)
    monkeypatch.setattr(device_worker, "LOCKS", tmp_path)
    monkeypatch.setattr(
        device_worker, "_open", lambda worker, index: vars(found[index]) | {"sweeps_on": trial._sweeps_on()}
    )
    local = cluster.LocalCluster(on_wait=pytest.fail)
    local.close()
    assert [each["uuid"] for each in local.devices] == taken


def test_one_sweeps_compiles_do_not_hold_up_the_next(tmp_path, monkeypatch):
    engine, target, asked = kp.engine(write_toy(tmp_path / "toy")), find_target("h100"), list[Worker]()
    problem = engine._spec.signature.problem({"n": 256})
    hung, waiting, later = (
        lower(engine._spec, each, problem, target).steps[0].request for each in engine._spec.expand({})
    )

    def ask(self, worker, request):
        asked.append(worker)
        return worker.call("time:sleep", 1000, timeout=60) if request == hung else "reached"

    monkeypatch.setenv("KERNELPICK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler.Compiler, "_ask", ask)
    monkeypatch.setattr(cluster, "_spare_cores", lambda devices: 1)
    monkeypatch.setattr(device_worker, "LOCKS", tmp_path)
    monkeypatch.setattr(device_worker, "_open", lambda worker, index: {"uuid": "gpu", "sweeps_on": [0]})
    with closing(cluster.LocalCluster(on_wait=pytest.fail)) as local:
        first, second = (local.compile(each, target) for each in (hung, waiting))
        while not (first.done() or (asked and asked[0].alive)):
            time.sleep(0.001)
        local.drop_compiles()
        assert ("SIGKILL" in first.result(), second.cancelled()) == (True, True)
        assert local.compile(later, target).result().endswith("reached")


def test_a_dask_worker_does_not_wait_for_its_own_sweep(tmp_path, monkeypatch):
    monkeypatch.setattr(device_worker, "LOCKS", tmp_path)
    monkeypatch.setattr(device_worker, "_open", lambda worker, index: {"name": "MI300X", "uuid": "shared"})
    first = device_worker.DeviceWorker(0, sweep="ours")
    with pytest.raises(InputError, match="two workers of this sweep have GPUs with the UUID shared"):
        device_worker.DeviceWorker(1, pytest.fail, sweep="ours")
    first.close()
    assert [each.name for each in tmp_path.iterdir()] == ["kernelpick-shared.lock"]


@pytest.mark.parametrize(
    ("arch", "hip", "cuda", "wanted"),
    [
        ("gfx942", "4,5,6", "1,2,3", ("HIP_VISIBLE_DEVICES", ["4", "6"])),
        ("gfx942", "", "", ("CUDA_VISIBLE_DEVICES", ["0", "2"])),
        ("sm_90", "4,5,6", "1,2,3", ("CUDA_VISIBLE_DEVICES", ["1", "3"])),
    ],
)
def test_a_worker_is_given_its_gpu_by_the_variable_that_wins(monkeypatch, arch, hip, cuda, wanted):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", hip)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", cuda)
    assert cluster._visible_gpus({"target": {"arch": arch}, "sweeps_on": [0, 2]}) == wanted
