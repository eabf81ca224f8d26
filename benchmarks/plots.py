"""Scores the shipped GEMM model on the recorded exhaustive sweep, and draws the manual's plot. Needs no GPU.

python benchmarks/plots.py
"""

import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        with tarfile.open(ROOT / "benchmarks/data/gemm_sweeps.tar.xz") as archive:
            archive.extractall(scratch, filter="data")
        evaluate = ["evaluate", "unseen", "--model", ROOT / "packs/gemm/models/sm_90"]
        subprocess.run([sys.executable, "-m", "kernelpick", *evaluate], cwd=scratch, check=True)
        first = re.search(r"<svg.*?</svg>", Path(scratch, "report.html").read_text(), re.DOTALL)
    (ROOT / "docs/gemm_picks.svg").write_text(re.sub(r" +\n", "\n", first[0]) + "\n")
