"""How well the general model orders the configs of kernels that it never saw. Needs no GPU.

    python benchmarks/general.py held-out benchmarks/data/h100_corpus.jsonl.gz [PACKAGES_FILE]
    python benchmarks/general.py across --fit CALIBRATION --score PACKAGES_FILE [--replay 270/540]
    python benchmarks/general.py gemm FOLDER
    python benchmarks/general.py fit FILE... -o MODEL    # `kernelpick fit`, on a mock H100

Each figure is the best time over that of the first pick, or of the best of the first 4 or 8: a geometric
mean over a kernel's calls, and then over kernels. The files are those of `kernelpick calibrate` or of
`packages.measure`, whose packages must be installed. docs/benchmarks.md says where the GEMM tables are from.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from prior import estimates

from kernelpick import cli
from kernelpick.heuristics.fitting.general import TRIES, Example, efficiencies, fit_general, overall
from kernelpick.heuristics.general.features import Describer, estimate
from kernelpick.heuristics.general.model import SHIPPED, GeneralModel, load_general
from kernelpick.heuristics.pick.counted import UNFIT
from kernelpick.jit.triton_backend.live import LiveKernel
from kernelpick.tuning.corpus import CASES, timings
from kernelpick.tuning.corpus.examples import examples_of
from kernelpick.variants.errors import InputError
from kernelpick.variants.target import TARGETS, Target

Scores = Mapping[str, np.ndarray]  # by kernel

LEAST_CONFIGS = 24  # of a call that is scored
GROUPS = {name: case.kind for name, case in CASES.items()}  # `read` adds the others' packages
GPUS = [TARGETS["mi250"], TARGETS["a100"], TARGETS["l40s"], TARGETS["h100"]]
SIZES = ["M", "N", "K"]
FIELDS = {f"BLOCK_SIZE_{axis}": f"BLOCK_{axis}" for axis in "MNK"} | {"GROUP_SIZE_M": "GROUP_M"}
FIELDS |= {"num_warps": "num_warps", "num_stages": "num_stages"}


class ByTime(NamedTuple):
    """Stands in for a model, and orders configs by an estimate of their times."""

    times: Callable[[Any], np.ndarray]

    def rank(self, described: Any, _: np.ndarray) -> tuple[np.ndarray, None]:
        return np.argsort(self.times(described), kind="stable"), None


BARE = ByTime(lambda described: estimate(described.cycles)[1])


def mock_h100() -> AbstractContextManager[None]:
    """Some packages cannot be imported without a GPU."""
    from packages import mock  # which takes seconds

    return mock.mock_h100()


def read(paths: Sequence[Path], share: Fraction | int = 1) -> list[Example]:
    """`share` is the part of each file to take, from its start."""
    found = []
    for file in timings.files_in(paths):
        machine, lines = timings.read_records(file)
        records = list(lines)
        GROUPS.update({each["kernel"]: each["package"] for each in records if "package" in each})
        with mock_h100() if "packages" in machine else nullcontext():
            found += examples_of(machine, records[: round(min(share, 1) * len(records))])
    return found


def wide(examples: Sequence[Example]) -> list[Example]:
    found = [each for each in examples if len(each.micros) >= LEAST_CONFIGS]
    if not found:
        raise InputError(f"no call has {LEAST_CONFIGS} timed configs")
    return found


def heading(first: str, columns: Sequence[str]) -> None:
    print(f"{'':28}" + "".join(f"{name:>22}" for name in columns))
    print(f"{first:>28}" + f"{'first':>10}{'of 4':>6}{'of 8':>6}" * len(columns))


def line(name: str, count: int, columns: Sequence[Scores]) -> None:
    figures = ("{:10.3f}{:6.3f}{:6.3f}".format(*overall(each)) for each in columns)
    print(f"{name:22}{count:6}" + "".join(figures), flush=True)


def report(columns: Mapping[str, Scores], examples: Sequence[Example]) -> None:
    columns, groups = {**columns, "random order": efficiencies(None, examples)}, defaultdict(list)
    for kernel in columns["random order"]:
        groups[GROUPS[kernel]].append(kernel)
    heading("kernels", [*columns])
    for name, kernels in {**groups, "overall": [*columns["random order"]]}.items():
        line(name, len(kernels), [{kernel: each[kernel] for kernel in kernels} for each in columns.values()])
    print(f"{len(examples):,} calls, each with {LEAST_CONFIGS} or more timed configs")


def held_out(fitted: Sequence[Example], scored: Sequence[Example]) -> dict[str, np.ndarray]:
    """Each group of `scored`, under a model that is fitted to the other groups of `fitted`."""
    found: dict[str, np.ndarray] = {}
    for group in dict.fromkeys(GROUPS[each.kernel] for each in scored):
        model = fit_general([each for each in fitted if GROUPS[each.kernel] != group], {})
        found |= efficiencies(model, [each for each in scored if GROUPS[each.kernel] == group])
    return found


def score_held_out(options: argparse.Namespace) -> None:
    examples = read(options.files)
    scored = wide([each for each in examples if each.kernel not in CASES] or examples)
    print(
        f"Each {'kind' if scored[0].kernel in CASES else 'package'} has a model that is fitted to the rest."
    )
    report({"held out": held_out(examples, scored), "bare estimate": efficiencies(BARE, scored)}, scored)


def score_across(options: argparse.Namespace) -> None:
    share = options.replay or Fraction(1)
    fitted, scored = read(options.fit, share), wide(read(options.score))
    seen = {each.kernel for each in fitted}
    if options.replay:
        print(f"A REPLAY of the first {float(share):.0%} of each file's lines, and no run of its own.")
    print(f"Fitted to {sum(len(each.micros) for each in fitted):,} timings of {len(seen)} kernels.")
    unseen = [each for each in scored if each.kernel not in seen]
    columns = {"fitted": efficiencies(fit_general(fitted, {}), unseen)}
    if again := seen & {each.kernel for each in scored}:
        print(f"{len(again)} scored kernels are among those, so each is scored by a model without its group.")
        columns["fitted"] |= held_out(fitted, [each for each in scored if each.kernel in again])
    print("The shipped model is not held out from any kernel that it was fitted to.")
    report(columns | {"shipped": efficiencies(load_general(SHIPPED / "sm_90.json"), scored)}, scored)


def score_gemm(options: argparse.Namespace) -> None:
    model = load_general(SHIPPED / "sm_90.json")
    heading("problems", ["the H100's model", "bare estimate", "prior, from names", "random order"])
    for target in GPUS:
        file = options.folder / f"gemm_fp16_{target.product}.csv.gz"
        if not file.exists():
            print(f"{target.product:22}skipped: there is no {file}")
            continue
        problems = [rows for _, rows in gemm_table(file, target).groupby(SIZES) if len(rows) > max(TRIES)]
        orders = [*zip(*(gemm_orders(model, rows, target) for rows in problems), strict=True)]
        columns = [efficiencies(ByTime(np.asarray), each) for each in orders]
        line(target.product, len(problems), [*columns, efficiencies(None, orders[0])])


def gemm_table(file: Path, target: Target) -> pd.DataFrame:
    """Repeats count once, at their median. `prior` is the prior's estimate."""
    timed = pd.read_csv(file).query("status == 'ok'")
    table = timed.groupby([*SIZES, *FIELDS], as_index=False, sort=False)["time_ms"].median()
    table["num_stages"] = table["num_stages"].clip(lower=1)  # 0 meant no pipelining
    return table.assign(prior=estimates(table, SIZES, [*FIELDS], target))


def gemm_orders(model: GeneralModel, rows: pd.DataFrame, target: Target) -> list[Example]:
    """One problem, with what each picker sorts by. The corpus's `matmul` stands in for the tutorial's."""
    case, configs = CASES["matmul"], rows[[*FIELDS]].rename(columns=FIELDS).to_dict("records")
    launch = case.build(
        {name.lower(): int(rows[name].iloc[0]) for name in SIZES} | {"dtype": "float16"}, "meta"
    )
    counts, sizes = LiveKernel(case.kernel.fn).counter(configs)(launch.args, {}, launch.grid)
    describer = Describer(counts, target)
    described, bias = describer(sizes), np.float32(-UNFIT) * ~describer.fits(sizes)  # as at a launch
    keys = model.rank(described, bias)[0].argsort(), np.log(BARE.times(described)) - bias, rows["prior"]
    return [Example(case.name, each, rows["time_ms"].to_numpy()) for each in keys]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (command := commands.add_parser("held-out")).set_defaults(run=score_held_out)
    command.add_argument("files", type=Path, nargs="+")
    (command := commands.add_parser("across")).set_defaults(run=score_across)
    command.add_argument("--fit", type=Path, nargs="+", required=True)
    command.add_argument("--score", type=Path, nargs="+", required=True)
    command.add_argument("--replay", type=Fraction, metavar="N/T", help="the first N seconds of a run of T")
    (command := commands.add_parser("gemm")).set_defaults(run=score_gemm)
    command.add_argument("folder", type=Path)
    commands.add_parser("fit", add_help=False).set_defaults(run=None)
    options, rest = parser.parse_known_args(argv)
    if options.run is None:
        with mock_h100():
            cli.main(["fit", *rest])
    options = parser.parse_args(argv)
    try:
        options.run(options)
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
