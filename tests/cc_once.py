"""Builds each C library once in a run of the suite: cc_once.py FOLDER COMPILER ARGS...

Every test with a cache of its own builds the scorer or the launcher again, which takes two seconds and gives
the same bytes. Headers and search paths are not in the key, since no test changes what they hold.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path


def install(folder, built):
    """Returns a PATH on which the C compilers keep their libraries in `built`."""
    built.mkdir(exist_ok=True)
    for name in ("cc", "gcc"):
        if real := shutil.which(name):
            command = shlex.join([sys.executable, "-IS", __file__, str(built), real])
            (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def main(built, *command):
    if not {"-shared", "-o"} <= set(command):
        return subprocess.call(command)
    out = command[command.index("-o") + 1]
    words = [word for word in command if word != out and not word.startswith(("-I", "-L"))]
    recipe = [Path(word).read_bytes() if word.endswith((".c", ".o")) else word for word in words]
    kept = Path(built, hashlib.sha256(repr(recipe).encode()).hexdigest())
    if kept.exists():
        shutil.copy(kept, out)
    elif code := subprocess.call(command):
        return code
    else:
        Path(shutil.copy(out, f"{kept}.{os.getpid()}")).replace(kept)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
