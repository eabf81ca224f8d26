"""What this machine has and lacks for picking, compiling and launching. Checking changes nothing."""

from collections.abc import Callable, Iterable, Iterator

from kernelpick.cli.diagnosis import state, toolchain
from kernelpick.cli.diagnosis.finding import Finding


def diagnose() -> list[Finding]:
    torch, triton, flydsl = map(toolchain.probe, ("torch", "triton", "flydsl"))
    gpu = torch.facts.get("gpu")
    checks: dict[str, Callable[[], Iterable[Finding]]] = {
        "gpu": lambda: toolchain.check_gpu(torch),
        "torch": lambda: toolchain.check_torch(torch),
        "triton": lambda: toolchain.check_triton(triton),
        "flydsl": lambda: toolchain.check_flydsl(flydsl),
        "c compiler": lambda: toolchain.check_c_compiler(needed=gpu is not None),
        "settings": state.check_settings,
        "cache": state.check_cache,
        "bundle": state.check_bundles,
        "packs": state.check_packs,
        "models": lambda: state.check_models(gpu),
    }
    return [finding for topic, check in checks.items() for finding in _guarded(topic, check)]


def _guarded(topic: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """A broken installation can raise anything, and must not hide the other findings."""
    try:
        yield from check()
    except Exception as error:
        advice = "mend the other problems, then run this again"
        yield Finding(topic, "problem", f"cannot be checked: {type(error).__name__}: {error}", advice)
