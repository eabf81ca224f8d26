"""`fit`, `rank` and `evaluate`, on a simulated kernel whose best tile grows with the problem."""

import csv
import json
import math
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from kernelpick import settings
from kernelpick.cli import main
from kernelpick.heuristics.fitting import fit
from kernelpick.heuristics.fitting.evaluation import Picks
from kernelpick.heuristics.storage import load_model, save_model
from kernelpick.report import _interval
from kernelpick.tables.timings import read_timings
from kernelpick.tuning import install
from kernelpick.tuning.dataset import Dataset
from kernelpick.variants.target import find_target

pytestmark = pytest.mark.filterwarnings("default::kernelpick.variants.errors.KernelpickWarning")

HEADER = ["m", "n", "block", "warps", "time"]
FLAGS = ["--problem", "m,n", "--variant", "block,warps", "--time", "time", "--target", "h100"]
SEEN = list(product([round(64 * 1.5**power) for power in range(14)], [1, 3, 8]))
UNSEEN = list(product([80, 400, 2500, 11000], [2, 6]))
FEW = [(64, 1), (70, 1), (12000, 8), (80, 1)]  # seed 0 holds out the large one, which is unlike the rest


def seconds(m, n, block, warps):
    return round(math.ceil(math.ceil(m / block) * n / 132) * (block + 24) * (1 + abs(warps - 4) / 20), 2)


def rows_of(problems, time=seconds):
    pairs = product(problems, product([8, 16, 32, 64, 128, 256], [2, 4, 8]))
    return [[*problem, *variant, time(*problem, *variant)] for problem, variant in pairs]


def write(path, rows, header=HEADER):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read(path):
    return list(csv.reader(Path(path).read_text().splitlines()))


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.fixture(scope="module", autouse=True)
def _brief_training():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit, "TEACHER", fit.TEACHER._replace(networks=1, epochs=12, rows=6000))
        patch.setattr(fit, "STUDENT", fit.STUDENT._replace(epochs=12, rows=6000))
        yield


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, _brief_training):
    folder = tmp_path_factory.mktemp("fitted")
    with pytest.raises(SystemExit, match="0"):
        main(["fit", str(write(folder / "seen.csv", rows_of(SEEN))), *FLAGS, "-o", str(folder / "model")])
    write(folder / "unseen.csv", rows_of(UNSEEN))
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(fitted, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(fitted, tmp_path / "work"))
    capsys.readouterr()


def test_rank_picks_well_and_keeps_the_rows_as_they_were(cli):
    rows = [[f"0{m}", n, block, warps, f"{time:.2f}", "a, b"] for m, n, block, warps, time in rows_of(UNSEEN)]
    header = ["M", "N", "Block", "warps", "time", "note"]
    ran = cli("rank", "model", write("c.csv", rows[::-1], header), "-o", "picks.csv")
    assert (ran.code, ran.err) == (0, "")
    names, *picks = read("picks.csv")
    assert names == header
    assert [(int(m), int(n)) for m, n, *_ in picks] == UNSEEN[::-1]
    assert all(pick in [list(map(str, row)) for row in rows] for pick in picks)
    best = [min(row[-1] for row in rows_of([problem])) for problem in UNSEEN[::-1]]
    assert math.prod(time / float(pick[4]) for time, pick in zip(best, picks, strict=True)) ** (1 / 8) > 0.93


def test_times_have_no_influence_on_rank(cli):
    write("bare.csv", [row[:4] for row in rows_of(UNSEEN)], HEADER[:4])
    write("junk.csv", rows_of(UNSEEN, lambda *_: "n/a, 1.234"))
    picks = [cli("rank", "model", name).out for name in ("unseen.csv", "bare.csv", "junk.csv")]
    first, *others = ([row[:4] for row in csv.reader(text.splitlines())] for text in picks)
    assert len(first) == 9 and others == [first, first]


def test_rank_takes_new_variants_and_counts_problems_out_of_range(cli):
    ran = cli(
        "rank", "model", write("c.csv", [[10**7, 2, 512, 4, ""], [10**8, 2, 4, 4, ""], [99, 2, 24, 4, ""]])
    )
    assert ran.out.splitlines()[1:] == ["10000000,2,512,4,", "100000000,2,4,4,", "99,2,24,4,"]
    (warning,) = ran.err.splitlines()
    assert "2 of 3 problems lie outside" in warning


def test_a_wrong_variant_is_never_picked(cli):
    rows = [[*row, "ok"] for row in rows_of(SEEN)] + [[64, 1, 8, 4, "", "wrong"]]
    assert (
        cli("fit", write("t.csv", rows, [*HEADER, "status"]), *FLAGS, "-o", "new", "--json").json["rejected"]
        == 1
    )
    ran = cli("rank", "new", write("c.csv", [[64, 1, 8, 4, 1], [64, 1, 256, 8, 1], [96, 1, 8, 4, 1]]))
    assert ran.out.splitlines()[1:] == ["64,1,256,8,1"]
    assert "1 of 2 problems have no pick" in ran.err


def test_a_worse_refit_is_set_aside_unless_forced(cli):
    before = contents("model")
    write("few.csv", rows_of(FEW))
    ran = cli("fit", "few.csv", *FLAGS, "-o", "model", "--json")
    verdict = json.loads(ran.out)
    assert (ran.code, verdict["replaced"], contents("model")) == (1, False, before)
    assert verdict["held_out"]["new"]["geometric_mean"] < verdict["held_out"]["old"]["geometric_mean"] - 0.05
    assert "model.refused" in ran.err and "--force" in ran.err

    assert cli("fit", "few.csv", *FLAGS, "-o", "model", "--force", "--json").json["replaced"]
    assert contents("model") == contents("model.refused") != before


def test_a_better_refit_replaces_the_model_with_one_fitted_on_everything(cli):
    write("new.csv", rows_of(SEEN, lambda *row: round(1e6 / seconds(*row), 1)))
    verdict = cli("fit", "new.csv", *FLAGS, "-o", "model", "--json").json
    assert verdict["held_out"]["new"]["problems"] == 9
    assert verdict["held_out"]["new"]["geometric_mean"] > 0.9 > verdict["held_out"]["old"]["geometric_mean"]
    assert cli("fit", "new.csv", *FLAGS, "-o", "fresh").code == 0
    assert contents("model") == contents("fresh")


def test_the_same_timings_are_fitted_once_and_not_compared(cli, monkeypatch):
    fits = []
    monkeypatch.setattr(install, "fit", lambda *args, **kwargs: fits.append(1) or fit.fit(*args, **kwargs))
    verdict = cli("fit", write("t.csv", rows_of(SEEN)[::-1]), *FLAGS, "-o", "model", "--json").json
    assert (verdict["replaced"], verdict["held_out"], len(fits)) == (True, None, 1)


def test_a_damaged_model_is_bad_input_to_rank_and_is_replaced_by_fit(cli):
    for file in Path("model").iterdir():
        file.write_bytes(file.read_bytes()[:50])
    assert "model" in cli("rank", "model", "unseen.csv").refused()
    assert "damaged" in cli("fit", "seen.csv", *FLAGS, "-o", "model", "--json").json["summary"]
    assert cli("rank", "model", "unseen.csv").code == 0


def test_a_folder_that_is_no_model_is_never_replaced(cli):
    before = contents("model")
    assert "not a model" in cli("fit", "seen.csv", *FLAGS, "-o", ".", "--force").refused()
    assert contents("model") == before


def test_only_force_overwrites_what_may_not_be_ours(cli):
    Path("model/model.json").write_text('{"format": 99}')
    Path("other").mkdir()
    Path("other/model.json").write_text("{}")
    for folder in ("model", "other"):
        assert "add --force" in cli("fit", "seen.csv", *FLAGS, "-o", folder).refused()
    assert cli("fit", "seen.csv", *FLAGS, "-o", "model", "--force").code == 0


def test_a_rival_elsewhere_is_judged_when_nothing_is_installed():
    timings = read_timings(write("few.csv", rows_of(FEW)), ["m", "n"], ["block", "warps"], "time")
    verdict = install.install(Dataset(timings, find_target("h100")), Path("new"), Path("gone"), Path("model"))
    assert verdict.summary.startswith("worse than model on 1 held-out")
    assert not verdict.replaced and not Path("new").exists()


@pytest.mark.parametrize(
    ("seen", "efficiencies", "how"),
    [
        ("8", [1, 0.9], "about as good as"),
        (None, [1, 0.9], "about as good as"),  # as release 0.1 wrote it
        ("4000", [1, 0.9], "worse than"),
        ("4000", [0.98, 0.98], "not clearly as good as"),
        ("4000", [0.98] * 40, "no worse than"),
    ],
)
def test_doubt_counts_against_a_model_that_saw_far_fewer_problems(monkeypatch, seen, efficiencies, how):
    old = load_model(Path("model"))
    assert old.origin[install.PROBLEM_COUNT] == str(len(SEEN))
    save_model(replace(old, origin={install.PROBLEM_COUNT: seen} if seen else {}), Path("model"))
    scores = iter([np.array(efficiencies), np.full(len(efficiencies), 0.98)])

    def evaluate(*_):
        rows = np.zeros(len(each := next(scores)), int)
        return SimpleNamespace(pickers={"model": Picks(rows, each, rows)})

    monkeypatch.setattr(install, "fit", lambda *_, **__: old)
    monkeypatch.setattr(install, "evaluate_model", evaluate)
    timings = read_timings("unseen.csv", ["m", "n"], ["block", "warps"], "time")
    verdict = install.install(Dataset(timings, find_target("h100")), Path("new"), Path("model"))
    assert verdict.summary.startswith(how)
    assert verdict.replaced == Path("new").exists() == (how in ("about as good as", "no worse than"))


def test_sweeps_need_no_flags_and_can_be_installed(cli):
    for folder, table in {"a": "seen.csv", "b": "unseen.csv"}.items():
        ran = cli("sweep", "--replay", table, *FLAGS, "--budget", "100%", "--no-fit", "-o", folder)
        assert ran.code == 0, ran.err
    assert "--install needs" in cli("fit", "a", "--install").refused()
    assert "drop --time" in cli("fit", "a", "--time", "time", "-o", "new").refused()
    assert "measured on sm_90" in cli("fit", "a", "--target", "gfx942", "-o", "new").refused()
    assert cli("evaluate", "b", "--model", "model", "--json").json["problems"] == len(UNSEEN)

    def measured_on(device):
        origin = {"engine": "my:kernel", "device": device}
        for file in Path().glob("?/settings.json"):
            file.write_text(json.dumps(json.loads(file.read_text()) | {"origin": origin}))

    measured_on("interpreter")
    assert "say nothing of a GPU" in cli("fit", "a", "b", "--install").refused()
    assert not any(settings.model_dir().iterdir())
    measured_on("H100")
    result = cli("fit", "a", "b", "--install", "--json").json
    assert result["model"] == str(settings.model_dir() / "my-kernel/sm_90")
    assert result["problems"] == len(SEEN) + len(UNSEEN)


def test_evaluate_by_folds(cli):
    figures = cli("evaluate", "seen.csv", *FLAGS, "--folds", 2, "--json").json
    assert list(figures["pickers"]) == ["model", "nearest tuned shape", "prior", "best single variant"]
    assert figures["geometric_mean"] > figures["pickers"]["best single variant"]["geometric_mean"] + 0.1
    assert sum(each["pickers"]["model"]["problems"] for each in figures["regimes"].values()) == len(SEEN)
    page, (low, high) = Path("report.html").read_text(encoding="utf-8"), figures["interval"]
    assert f"<td>{figures['geometric_mean']:.3f}</td><td>{low:.3f} to {high:.3f}</td>" in re.sub(
        r">\s+<", "><", page
    )


def test_the_interval_is_about_two_standard_errors_each_way():
    efficiency = np.exp(-np.random.default_rng(1).uniform(0, 0.4, 400))
    logs = np.log(efficiency)
    expected = np.exp(logs.mean() + np.array([-1.96, 1.96]) * logs.std() / 20)
    assert _interval(Picks(None, efficiency, None)) == pytest.approx(expected, abs=0.001)


def test_fit_shows_its_steps_on_stderr(cli):
    ran = cli("fit", "seen.csv", *FLAGS, "-o", "new", "--json")
    assert ran.json["timings"] == 756
    assert [line[-5:] for line in ran.err.splitlines()] == ["(1/3)", "(2/3)", "(3/3)"]


def test_evaluate_scores_the_picks_that_rank_makes(cli):
    picks = list(csv.reader(cli("rank", "model", "unseen.csv").out.splitlines()))[1:]
    best = [min(row[-1] for row in rows_of([problem])) for problem in UNSEEN]
    mean = math.prod(time / float(pick[4]) for time, pick in zip(best, picks, strict=True)) ** (1 / 8)
    ran = cli("evaluate", "unseen.csv", "--model", "model", "--time", "time")
    assert (ran.code, ran.err) == (0, "")
    assert (
        next(line.split()[1] for line in ran.out.splitlines() if line.split()[:1] == ["model"])
        == f"{mean:.3f}"
    )
    assert "these same problems" in cli("evaluate", "seen.csv", "--model", "model", "--time", "time").err


def test_names_stay_text_in_the_report(cli):
    names = ["<script>x</script>", r"$\oops{$ 横"]
    table = write("<b>&.csv", rows_of(UNSEEN), [*names, *HEADER[2:]])
    ran = cli("evaluate", table, *FLAGS, "--problem", ",".join(names), "--folds", 2, "-o", "deep/r.html")
    assert (ran.code, ran.err) == (0, "")
    tags, links, texts, parser = [], [], [], HTMLParser()
    parser.handle_data = texts.append
    parser.handle_starttag = lambda tag, attributes: (
        tags.append(tag),
        links.extend(value for name, value in attributes if name.endswith(("href", "src"))),
    )
    parser.feed(Path("deep/r.html").read_text(encoding="utf-8"))
    assert tags.count("svg") == 3 and not {"script", "b"} & set(tags)
    assert all(link.startswith("#") for link in links)
    assert set(names) <= set(texts)


FIT = ["fit", "seen.csv", *FLAGS, "-o", "new"]
EVALUATE = ["evaluate", "seen.csv", *FLAGS]
BAD = {
    "cannot find gone.csv": ["fit", "gone.csv", *FLAGS, "-o", "new"],
    "did you mean 'block'": [*FIT, "--variant", "blok"],
    "as both problem and variant": [*FIT, "--variant", "block,n"],
    "as both time and facts": [*FIT, "--facts", "time"],
    "with --variant, --time": ["fit", "seen.csv", "--problem", "m", "-o", "new"],
    "unknown target": [*FIT, "--target", "h1000"],
    "either -o MODEL": FIT[:-2],
    "is a file": [*FIT, "-o", "seen.csv"],
    "cannot write": [*FIT, "-o", "seen.csv/new"],
    "is for the columns m,n, not m": [*FIT, "--problem", "m", "-o", "model"],
    "is for sm_90, not gfx942": [*FIT, "--target", "mi300x", "-o", "model"],
    "too small: fitting needs": ["fit", "tiny.csv", *FLAGS, "-o", "new"],
    "give one table": [*FIT, "unseen.csv"],
    "not a sweep's folder": ["fit", "model", "-o", "new"],
    "gone": ["rank", "gone", "unseen.csv"],
    "no column 'warps'": ["rank", "model", "narrow.csv"],
    "is also the input": ["rank", "model", "unseen.csv", "-o", "unseen.csv"],
    "cannot write model": [*EVALUATE, "-o", "model"],
    "cannot make 1 folds": [*EVALUATE, "--folds", 1],
    "cannot make 50 folds": [*EVALUATE, "--folds", 50],
    "problem.n": [*EVALUATE, "--model", "model", "--problem", "m"],
}


@pytest.mark.parametrize(("message", "args"), BAD.items(), ids=BAD)
def test_bad_input_is_refused_before_any_fitting(cli, monkeypatch, message, args):
    monkeypatch.setattr(fit, "train", None)
    write("tiny.csv", [*rows_of(SEEN[:2]), [5, 5, 8, 2, "nan"]])
    write("narrow.csv", [[64, 1, 8]], HEADER[:3])
    before = sorted(Path().iterdir())
    assert message in cli(*args).refused()
    assert sorted(Path().iterdir()) == before


def test_evaluate_does_not_replace_a_page_that_is_not_its_own_unasked(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (page := tmp_path / "report.html").write_text("<h1>Coverage</h1>")
    assert "report.html is not a report of kernelpick's" in cli("evaluate", "timings.csv").refused()
    assert page.read_text() == "<h1>Coverage</h1>"
