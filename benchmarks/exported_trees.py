"""What is lost when `export` distils a model into hipDNN's trees, scored on recorded H100 sweeps.

    python benchmarks/exported_trees.py [ENGINE...]

Only the H100 has timings, so each engine's H100 model is distilled over its shortlist. The files are then
read back by the tests' own ranker. Neither the model nor the trees saw the problems. No GPU is needed.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import kernelpick as kp
from kernelpick.cli.common import print_table
from kernelpick.exchange.hipdnn.heuristic import PROBLEMS, distil
from kernelpick.exchange.hipdnn.kernels import Export, Kernel
from kernelpick.heuristics.pick.rules import Rules
from kernelpick.heuristics.scorer.bulk import score_columns
from kernelpick.jit.backend import context_of
from kernelpick.runtime.models import open_model, shipped_path
from kernelpick.tuning.dataset import read_sweeps
from kernelpick.tuning.harness.host import Host

HERE = Path(__file__).absolute().parent
sys.path.append(str(HERE.parent / "tests"))
from hipdnn_ranker import Ranker  # noqa: E402

SWEEPS = {
    "gemm": ["gemm_sweeps/unseen"],
    "attention": ["pack_sweeps/unseen/prefill", "pack_sweeps/unseen/decode"],
    "mla_decode": ["pack_sweeps/unseen/mla_decode"],
    "rms_norm": ["pack_sweeps/unseen/rms_norm"],
}


def scores(name: str, scratch: Path) -> list[object]:
    spec, sweeps = kp.engine(name)._spec, [read_sweeps([scratch / each]) for each in SWEEPS[name]]
    target = sweeps[0].target
    model, context = open_model(spec, shipped_path(spec, target.arch), target.arch), context_of(target)
    unseen = {str(spec.signature.problem(row)) for each in sweeps for row in each.timings.records("problem")}
    problems = [each for each in Host(spec).problems(PROBLEMS, 0) if str(each) not in unseen]
    rules = Rules(spec, target)
    packs = {each: next(p for p in spec.packs if each.template in p.templates) for each in model.variants}
    conditions = [(variant, [rules.criteria([pack])]) for variant, pack in packs.items()]
    heuristic = distil(spec, target, conditions, problems, model)
    assert heuristic
    (folder := scratch / name).mkdir()
    export = Export(spec, target, [Kernel(each, problems[0], "", {}, {}, {}) for each in packs], folder)
    export.ranking(heuristic, [])
    ranker, logs = Ranker(folder), []
    for timings in (each.timings.merged() for each in sweeps):
        found = [spec.find(row, context) for row in timings.records("kernel")]
        places = np.array([model.variants.index(each) if each in packs else -1 for each in found])
        values = timings.records("problem")
        for rows in timings.by_problem():
            if len(rows := rows[places[timings.variant[rows]] >= 0]) < 2:
                continue
            own, problem = (
                places[timings.variant[rows]],
                spec.signature.problem(values[timings.problem[rows[0]]]),
            )
            columns = {key: column.take(own) for key, column in model.columns.items()}
            by_model = score_columns(model.model.ranker, {**context, **problem.env, **columns}, len(own))
            names = {**problem.symbols, "device.cu_count": target.cu_count}
            by_trees = ranker.scores(names, [export.metadata[place] for place in own])
            logs.append(np.log(timings.efficiency[rows[[by_model.argmax(), by_trees.argmax()]]]))
    means = (f"{each:.3f}" for each in np.exp(np.mean(logs, axis=0)))
    return [name, len(logs), *means, heuristic.fidelity, ranker.features, f"{len(ranker.data) / 1e6:.1f}"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("gemm_sweeps", "pack_sweeps"):
            with tarfile.open(HERE / "data" / f"{name}.tar.xz") as archive:
                archive.extractall(Path(scratch) / name, filter="data")
        rows = [scores(name, Path(scratch)) for name in sys.argv[1:] or SWEEPS]
    print_table(["engine", "problems", "model", "trees", "fidelity", "features", "MB"], rows)


if __name__ == "__main__":
    main()
