"""Runs the examples of each guide in order, in an empty folder.

A Python block whose first line is `# NAME.py` is saved under that name. One marked `gpu` needs a GPU.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

BLOCK = re.compile(r"^```(python|sh)( gpu)?\n(.*?)^```", re.MULTILINE | re.DOTALL)


def follow(guide: Path, folder: Path) -> None:
    has_gpu = torch.cuda.is_available()
    env = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "KERNELPICK_CACHE_DIR": str(folder / ".cache"),
        "TRITON_INTERPRET": "0" if has_gpu else "1",
    }
    for language, needs_gpu, text in BLOCK.findall(guide.read_text()):
        if named := re.match(r"# (\w+\.py)\n", text):
            (folder / named[1]).write_text(text)
        elif has_gpu or not needs_gpu:
            print(f"\n{guide.name}:\n{text}", flush=True)
            command = [sys.executable, "-c"] if language == "python" else ["bash", "-ec"]
            subprocess.run([*command, text], cwd=folder, env=env, check=True)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            follow(Path(name), Path(scratch))
