"""The `doctor` command: what this machine lacks for picking, compiling and launching. It changes nothing."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

from kernelpick import settings
from kernelpick.bundling.inventory import bundle_faults
from kernelpick.cache import Bundle, database
from kernelpick.cache.files import try_writing
from kernelpick.cli.common import JsonOption, print_json
from kernelpick.heuristics.general.model import load_general
from kernelpick.jit.backend import (
    FLYDSL,
    INTERPRETER,
    NEWEST_TRITON,
    OLDEST_TRITON,
    interpreting,
    is_supported,
    numbers_of,
)
from kernelpick.jit.device import current_device, gpus_left_out
from kernelpick.jit.worker import Worker, WorkerError
from kernelpick.runtime import registry, stores
from kernelpick.runtime.engine import Engine
from kernelpick.runtime.models import (
    describe_general,
    find_general,
    general_path,
    installed_path,
    misplaced_models,
    open_model,
    staleness,
)
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, KernelpickError
from kernelpick.variants.target import TARGETS

SECONDS = 120  # for one import or one C compile
_GET_TRITON = "install the Triton that your torch requires: ROCm's comes from the same index as its torch"


class Finding(NamedTuple):
    """The result of one check."""

    topic: str
    status: Literal["ok", "note", "problem"]  # only a problem would stop a launch or a compile
    found: str
    advice: str | None = None


class Probe(NamedTuple):
    """What importing a package showed. The default is for one that is not installed."""

    facts: Mapping[str, Any] = {}
    absence: str = "not installed"  # why there are no facts


def doctor(as_json: JsonOption = False) -> None:
    findings = list(diagnose())
    problems = dict.fromkeys(each.topic for each in findings if each.status == "problem")
    if as_json:
        print_json({"ok": not problems, "findings": [each._asdict() for each in findings]})
    else:
        width = max(len(each.topic) for each in findings)
        for each in findings:
            print(f"{each.status:7}  {each.topic:{width}}  {each.found}")
            if each.advice:
                print(f"{'':7}  {'':{width}}  -> {each.advice}")
    if problems:
        raise KernelpickError(f"a launch or a compile would fail; see the advice on {', '.join(problems)}")


def diagnose() -> Iterator[Finding]:
    torch, triton, flydsl = map(probe, ("torch", "triton", "flydsl"))
    gpu = torch.facts.get("gpu")
    checks = {  # generators, so each runs only in the loop below
        "gpu": check_gpu(torch),
        "torch": check_torch(torch),
        "triton": check_triton(triton),
        "flydsl": check_flydsl(flydsl),
        "c compiler": check_c_compiler(needed=gpu is not None),
        "settings": check_settings(),
        "cache": check_cache(),
        "bundle": check_bundles(),
        "packs": check_packs(),
        "models": check_models(gpu, may_import=bool(torch.facts and triton.facts)),
        "general model": check_general_models(gpu),
    }
    for topic, findings in checks.items():
        try:
            yield from findings
        except Exception as error:  # a broken installation can raise anything, and must not hide the rest
            advice = "mend the other problems, then run this again"
            yield Finding(topic, "problem", f"cannot be checked: {type(error).__name__}: {error}", advice)


def probe(package: str) -> Probe:
    """Import the package in a child process, since it may abort."""
    if find_spec(package) is None:
        return Probe()
    try:
        with closing(Worker({"TRITON_INTERPRET": "0"})) as worker:
            return Probe(worker.call(f"{__name__}:facts_here", package, timeout=SECONDS))
    except WorkerError as error:
        return Probe(absence=f"installed, but broken: {error}")


def facts_here(package: str) -> dict[str, Any]:
    """Runs in the child process."""
    module = import_module(package)
    facts: dict[str, Any] = {"version": str(module.__version__)}
    if package == "flydsl" and is_supported(package, facts["version"]):
        facts["linker"] = _flydsl_linker()
    if package == "torch":
        facts["build"] = "ROCm" if module.version.hip else "CUDA" if module.version.cuda else "the CPU"
        if device := current_device():
            target = {fact: getattr(device.target, fact) for fact in ("arch", "product", "cu_count")}
            facts["gpu"] = {"name": device.name, **target}
            facts["left_out"] = gpus_left_out()
    return facts


def _flydsl_linker() -> str | None:
    from kernelpick.jit.flydsl_backend.compile import rocm_path

    with tempfile.TemporaryDirectory() as scratch:
        try:
            root = rocm_path(Path(scratch))
        except InputError:
            return None
    return "Triton's" if root == Path(scratch) else f"ROCm's, in {root}"


def check_gpu(torch: Probe) -> Iterator[Finding]:
    if gpu := torch.facts.get("gpu"):
        yield Finding("gpu", "ok", "{name} ({arch}, {cu_count} compute units)".format(**gpu))
        for index, reason in torch.facts.get("left_out", ()):
            advice = "to sweep it, make it the first visible GPU"
            yield Finding("gpu", "note", f"sweeps leave out GPU {index}: {reason}", advice)
    else:
        advice = {
            "ROCm": "check `rocminfo`, HIP_VISIBLE_DEVICES, and your access to /dev/kfd and /dev/dri",
            "CUDA": "check `nvidia-smi` and CUDA_VISIBLE_DEVICES; an AMD GPU needs ROCm's build of torch",
        }.get(torch.facts.get("build", ""), "install a ROCm or CUDA build of torch")
        yield Finding("gpu", "note", "none found; `--target` picks and compiles without one", advice)
    if interpreting():
        found = "TRITON_INTERPRET is set, so kernels run on the CPU"
        yield Finding("gpu", "note", found, "unset it to launch on a GPU")


def check_torch(torch: Probe) -> Iterator[Finding]:
    if torch.facts:
        yield Finding("torch", "ok", "{version}, built for {build}".format(**torch.facts))
    else:
        yield Finding("torch", "problem", torch.absence, "install the ROCm or CUDA build for your GPU")


def check_triton(triton: Probe) -> Iterator[Finding]:
    version = triton.facts.get("version", "")
    release = _release(version)
    supported = "{}.{} to {}.{}".format(*OLDEST_TRITON, *NEWEST_TRITON)
    if not version:
        yield Finding("triton", "problem", triton.absence, _GET_TRITON)
    elif release < OLDEST_TRITON:
        yield Finding(
            "triton", "problem", f"{version} is too old", f"install a torch with Triton {supported}"
        )
    elif release > NEWEST_TRITON:
        yield Finding("triton", "note", f"{version} is untested", f"if it fails, use Triton {supported}")
    else:
        yield Finding("triton", "ok", f"{version}, which is supported")
    yield from _check_providers()
    numpy = metadata.version("numpy")
    if release == (3, 6) and _release(numpy) >= (2, 4):
        yield Finding(
            "triton",
            "problem" if interpreting() else "note",
            f"{version}'s interpreter fails beside NumPy {numpy}; `demo` uses it when there is no GPU",
            "pip install 'numpy<2.4'",
        )


def _check_providers() -> Iterator[Finding]:
    """pip lets two distributions write the same folder, which then holds files of both."""
    by_folder: dict[Path, dict[str, str]] = {}
    for each in metadata.distributions():
        if re.search(r"^triton/__init__\.py,", each.read_text("RECORD") or "", re.MULTILINE):
            by_folder.setdefault(Path(str(each.locate_file("triton"))), {})[each.name] = each.version
    for folder, versions in by_folder.items():
        if len(versions) > 1:
            names = sorted(versions)
            both = " and ".join(f"{name} {versions[name]}" for name in names)
            advice = f"pip uninstall {' '.join(names)}; then {_GET_TRITON}"
            yield Finding("triton", "problem", f"{both} overwrite each other in {folder}", advice)


def check_flydsl(flydsl: Probe) -> Iterator[Finding]:
    """Its gaps are only notes, since no shipped engine needs it."""
    version = flydsl.facts.get("version", "")
    if not is_supported("flydsl", version):
        advice = "for FlyDSL kernels only: pip install 'flydsl=={}.{}.*'".format(*FLYDSL)
        if flydsl != Probe():  # a package that is built from source may need this one, and not declare it
            advice += ", in another environment if a package such as AITER needs the present one"
        aside = f"{version} is not supported, so FlyDSL variants are set aside and Triton's run"
        yield Finding("flydsl", "note", aside if version else flydsl.absence, advice)
        return
    yield Finding("flydsl", "ok", f"{version}, which is supported")
    if linker := flydsl.facts["linker"]:
        yield Finding("linker", "ok", linker)
    else:
        yield Finding(
            "linker", "note", "none for FlyDSL", "install Triton, or set ROCM_PATH to ROCm's folder"
        )


def check_c_compiler(*, needed: bool) -> Iterator[Finding]:
    """Triton builds its launchers with it. The scorer is built with it too, but NumPy can stand in."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "cc"
    for source, lack, advice in [
        ("#include <math.h>", "does not work", "install gcc or clang, or name one in CC"),
        ("#include <Python.h>", "lacks Python.h", "install Python's headers, such as python3-dev"),
    ]:
        if not _builds(compiler, source):
            found = f"{compiler} {lack}, so Triton cannot launch on a GPU"
            yield Finding("c compiler", "problem" if needed else "note", found, advice)
            return
    yield Finding("c compiler", "ok", compiler)


def _builds(compiler: str, source: str) -> bool:
    flags = ["-shared", "-fPIC", "-I", sysconfig.get_path("include"), "probe.c", "-o", "probe.so"]
    with tempfile.TemporaryDirectory(prefix="kernelpick-") as folder:
        Path(folder, "probe.c").write_text(f"{source}\nint probe;\n")
        try:
            command = [*shlex.split(compiler), *flags]
            return not subprocess.run(command, cwd=folder, capture_output=True, timeout=SECONDS).returncode
        except (OSError, ValueError, subprocess.TimeoutExpired):
            return False


def _release(version: str) -> tuple[int, ...]:
    return numbers_of(version)[:2]


def check_settings() -> Iterator[Finding]:
    try:
        settings.compile_timeout()
        settings.mode()
        settings.may_compile()
        settings.quiet()
        settings.cache_size()
        for spec in _shipped().values():
            Engine(spec)  # reads the pins and the limits
    except InputError as error:
        yield Finding("settings", "problem", str(error), "correct that variable, or unset it")


def _shipped() -> dict[str, EngineSpec]:
    """Those of descriptors. Loading a function's would import torch, which may crash this process."""
    folders = registry.shipped().items()
    return {name: registry.load(folder) for name, folder in folders if not registry.function_engines(folder)}


def check_cache() -> Iterator[Finding]:
    """A fault here is only a note, since kernels are then compiled again."""
    root, folder = settings.cache_dir(), stores.binary_cache().folder
    try:
        try_writing(folder)
        # Opening the database would do, but closing it again drops this process's SQLite locks.
        if (file := folder / database.NAME).exists() and not os.access(file, os.W_OK):
            raise PermissionError(0, f"{file.name} is read-only")
    except OSError as error:
        found = f"{root} cannot be written ({error.strerror}), so every process compiles what it lacks"
        yield Finding("cache", "note", found, "set KERNELPICK_CACHE_DIR to a folder that you can write")
        return
    try:
        database.check(folder)
    except Exception as error:  # a damaged database raises almost anything
        yield Finding("cache", "note", f"{root} cannot be read ({error})", "kernelpick cache verify --mend")
    else:
        yield Finding("cache", "ok", f"{root} can be read and written")


def check_bundles() -> Iterator[Finding]:
    advice = "build it again with `kernelpick bundle`, or correct KERNELPICK_BUNDLE"
    for folder in settings.bundle_dirs():
        try:
            faults = bundle_faults(Bundle(folder))
        except InputError as error:
            faults = [str(error)]
        if faults:
            yield Finding("bundle", "note" if settings.may_compile() else "problem", faults[0], advice)
        else:
            yield Finding("bundle", "ok", f"{folder} is whole, and suits this compiler")


def check_packs() -> Iterator[Finding]:
    """The engines of other packages, and of KERNELPICK_PACK_PATH."""
    for each in registry.registered():
        if each.fault:
            yield Finding("packs", "note", f"{each.origin} is broken: {each.fault}", "mend it, or remove it")
        else:
            yield Finding("packs", "ok", f"{each.name}, in {each.folder}, from {each.origin}")


def check_models(gpu: Mapping[str, Any] | None, may_import: bool = True) -> Iterator[Finding]:
    """Check the models for the GPU's arch, or for every known arch if there is no GPU.

    Checking a function's model imports torch and Triton, so it is left out unless they `may_import`.
    """
    archs = [gpu["arch"]] if gpu else sorted({target.arch for target in TARGETS.values()})
    engines = _shipped()
    for fault in misplaced_models([*engines.values()]):
        found, _, advice = fault.rpartition("; ")
        yield Finding("models", "note", found, advice)
    for name, folder in sorted(registry.shipped().items(), key=lambda each: each[0] not in engines):
        bare, advice = [], f"run `kernelpick sweep {name}` on that GPU"
        for arch in archs:
            places = {
                "installed": installed_path(f"kernelpick:{name}", arch),
                "shipped": folder / "models" / arch,
            }
            present = {kind: path for kind, path in places.items() if os.path.lexists(path)}
            for kind, path in present.items() if name in engines or may_import else ():
                state, sound = _state_of(engines.get(name) or registry.load(folder), path, arch, gpu)
                found = f"the {kind} model for {arch} is {state}"
                yield Finding(name, "ok", found) if sound else Finding(name, "note", found, advice)
            if not present:
                bare.append(arch)
        if bare:
            yield Finding(name, "note", f"no model for {', '.join(bare)}, so the prior picks", advice)


def check_general_models(gpu: Mapping[str, Any] | None) -> Iterator[Finding]:
    """Check the one that serves the GPU or, if there is no GPU, those that are installed."""
    topic, advice = "general model", "run `kernelpick calibrate` on that GPU"
    archs = [gpu["arch"]] if gpu else sorted(file.stem for file in general_path("*").parent.glob("*.json"))
    for arch in archs:
        kind = "installed" if os.path.lexists(general_path(arch)) else "shipped"
        try:
            model = load_general(general_path(arch)) if kind == "installed" else find_general(arch)[1]
        except InputError as error:
            yield Finding(topic, "note", f"the installed one for {arch} is ignored: {error}", advice)
            continue
        found = f"the {kind} one serves {arch}; it is {describe_general(model)}"
        products = model.origin.get("product", "").split(", ")
        borrowed = model.origin.get("arch") != arch or (gpu and gpu["product"] not in products)
        sound = not borrowed and model.origin.get("device") != INTERPRETER
        yield Finding(topic, "ok", found) if sound else Finding(topic, "note", found, advice)


def _state_of(engine: EngineSpec, path: Path, arch: str, gpu: Mapping[str, Any] | None) -> tuple[str, bool]:
    """Describe a model's state, and say whether it is fine."""
    try:
        model = open_model(engine, path, arch).model
    except (InputError, OSError) as error:
        return f"damaged, and ignored: {error}", False
    doubts, theirs = [], model.target
    if gpu and (theirs.product, theirs.cu_count) != (gpu["product"], gpu["cu_count"]):
        doubts.append(f"borrowed from {theirs.product} with {theirs.cu_count} compute units")
    if reason := staleness(engine, model):
        doubts.append(f"stale, but still used: {reason}")
    return " and ".join(doubts) or f"present, from {theirs.product}", not doubts
