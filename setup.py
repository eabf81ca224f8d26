"""Refuses a checkout without symbolic links, from which setuptools would silently build a hollow wheel."""

from pathlib import Path

from setuptools import setup

for name in ("variants", "heuristics", "cache", "jit", "packs"):
    if not (Path(__file__).parent / "src" / "kernelpick" / name / "__init__.py").is_file():
        raise SystemExit(
            f"src/kernelpick/{name} must be a symbolic link to ../../{name}. "
            "Clone again with: git clone --config core.symlinks=true"
        )

setup()
