"""The commands `bundle` and `cache`."""

import itertools
import sys
from pathlib import Path
from typing import Annotated

import typer

from kernelpick import settings
from kernelpick.bundling import build, inventory
from kernelpick.cache.bundle import check_destination
from kernelpick.cache.files import bytes_in
from kernelpick.cli.choosing import CallsOption
from kernelpick.cli.common import JsonOption, counted, print_json, print_table
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.jit.device import target_of
from kernelpick.variants.errors import InputError, KernelpickError

BundlesArgument = Annotated[
    list[Path] | None,
    typer.Argument(metavar="[BUNDLE]...", help="Default: the cache, and what KERNELPICK_BUNDLE names."),
]
cache = typer.Typer(rich_markup_mode=None, invoke_without_command=True)


@settings.replaced(KERNELPICK_BUNDLE="")  # so that a stale one can be replaced
def bundle(
    engines: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ENGINE]...",
            help="Names, folders or file.py:kernel. Default: all that --calls recorded.",
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The bundle's folder.")] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(help="An arch or a product; repeat for more. Default: the GPU present."),
    ] = None,
    problem: Annotated[
        list[str] | None,
        typer.Option(
            "--problem",
            "-p",
            help="Every combination of, say, m=1..4096,n=4096,11008,k=4096,dtype=bf16; repeat for more. "
            "With several engines, start this and the next two with the engine, as in gemm:m=1.",
        ),
    ] = None,
    problems: Annotated[list[str] | None, typer.Option(metavar="FILE", help="A table of problems.")] = None,
    vary: Annotated[
        list[str] | None, typer.Option(help="Take each of --problems and --calls at all of, say, m=1..4096.")
    ] = None,
    calls: CallsOption = None,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Also serve batch-invariant mode.")
    ] = False,
    max_workspace: Annotated[
        list[str] | None, typer.Option(metavar="SIZE", help="Also serve this limit, such as 0 or 32MiB.")
    ] = None,
    only_count: Annotated[bool, typer.Option("--count", help="Only say how many binaries it takes.")] = False,
    jobs: Annotated[int | None, typer.Option(min=1, help="Compiles at once. Default: one a core.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the bundle that is there.")] = False,
    as_json: JsonOption = False,
) -> None:
    from kernelpick.bundling.gather import Sources, gather  # it imports pandas, which `cache` does not need

    def say(text: str) -> None:
        print(text, file=sys.stderr if as_json else sys.stdout, flush=True)

    if not only_count:
        if out is None:
            raise InputError("give --out, the bundle's folder, or --count")
        check_destination(out, force=force)
    limits = [settings.read_size("--max-workspace", text) for text in max_workspace or []]
    modes = itertools.product([None, *limits], [None, True] if batch_invariant else [None])
    served = [PickOptions(max_workspace=limit, batch_invariant=invariant) for limit, invariant in modes]
    targets = [*dict.fromkeys(map(target_of, target) if target else [target_of(None)])]
    parts = gather(
        engines or [], Sources(problem or [], problems or [], vary or [], calls or []), targets, served
    )
    build.report_refusals(parts)
    needed = build.count(part.requests for part in parts)
    result = {"binaries": needed}
    say(_binaries(needed))
    for part in parts:
        sizes = f"{counted(len(part.variants), 'variant')} and {counted(part.calls, 'call')}"
        say(f"  {part.name} on {part.target}: {len(part.requests):,} for {sizes}")
    if out and not only_count:
        compiled, size = build.build(parts, out, jobs, say, force=force), bytes_in(out)
        failed = build.count(part.failed for part in parts)
        built = build.count(part.requests for part in parts) - failed
        result = {"binaries": built, "failed": failed, "compiled": compiled, "bytes": size}
        say(f"Wrote {out}: {_binaries(built)}, {compiled:,} compiled now; {_size(size)}")
        say(f"Serve with KERNELPICK_BUNDLE={out.absolute()} KERNELPICK_NO_COMPILE=1")
    if as_json:
        print_json(result)


@cache.callback()
def _by_default(context: typer.Context, as_json: JsonOption = False) -> None:
    if context.invoked_subcommand is None:
        list_entries(as_json=as_json)
    elif as_json:
        raise InputError(f"--json goes last, as in `kernelpick cache {context.invoked_subcommand} --json`")


@cache.command("list")
def list_entries(bundles: BundlesArgument = None, as_json: JsonOption = False) -> None:
    """Show what the cache and bundles hold, by kernel, arch and compiler."""
    stores = inventory.list_stores(bundles)
    if as_json:
        print_json(stores)
        return
    for store in stores:
        limit = f" of at most {_size(store['limit'])}" if store["limit"] is not None else ""
        print(f"{store['kind']} in {store['folder']}: {_size(store['bytes'])}{limit}")
        if store["contents"]:
            print_table(list(store["contents"][0]), [list(row.values()) for row in store["contents"]])
        for note in store["notes"]:
            print(f"  {note}")


@cache.command()
def verify(
    bundles: BundlesArgument = None,
    mend: Annotated[bool, typer.Option("--mend", help="Remove what is damaged from the cache.")] = False,
    calls: CallsOption = None,
    engines: Annotated[
        list[str] | None,
        typer.Option("--engine", help="A folder or file.py:kernel that has moved since --calls recorded it."),
    ] = None,
    target: Annotated[
        list[str] | None, typer.Option(help="The GPU that serves --calls. Default: each of the bundle's.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check every checksum, and that bundles suit this compiler and cover --calls. Exits with 1 if not."""
    if (engines or target) and not calls:
        raise InputError("--engine and --target are for checking recorded calls; give --calls too")
    chosen, missing, sound = inventory.chosen_bundles(bundles), list[str](), "All is sound."
    if calls:
        from kernelpick.bundling import coverage

        count, targets, missing = coverage.check(
            chosen, calls, engines or [], [*map(target_of, target or [])]
        )
        sound = f"All is sound, and covers {counted(count, 'call')} on {', '.join(map(str, targets))}."
    damaged = [] if bundles else inventory.cache_faults(mend=mend)
    unfit = [*(fault for each in chosen for fault in inventory.bundle_faults(each)), *missing]
    faults = unfit if mend else damaged + unfit
    if as_json:
        print_json({"ok": not faults, "faults": faults, "mended": damaged if mend else []})
    else:
        lines = [*(f"mended: {each}" for each in damaged if mend), *faults]
        print("\n".join(lines) or sound)
    if faults:
        advice = "" if unfit else "; a launch treats them as misses, and --mend removes them"
        advice = "; build the bundle again with these --calls too" if missing else advice
        raise KernelpickError(f"faults found: {len(faults):,}{advice}")


@cache.command()
def clear(
    timings: Annotated[
        bool, typer.Option("--timings", help="Also forget what first calls and mode `measure` timed.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Remove the cached binaries. Models, sweeps and bundles stay."""
    freed = inventory.clear_cache(timings=timings)
    if as_json:
        print_json({"freed_bytes": freed})
    else:
        print(f"Freed {_size(freed)}.")


@cache.command()
def warm(bundles: BundlesArgument = None, as_json: JsonOption = False) -> None:
    """Load every binary of the bundles on this GPU, so that Triton builds its C launchers now."""
    loaded, folder = inventory.warm_launchers(bundles)
    if as_json:
        print_json({"loaded": loaded, "folder": folder})
    else:
        print(f"Loaded {_binaries(loaded)}. The launchers are in {folder}.")


def _binaries(count: int) -> str:
    return counted(count, "binary", "binaries")


def _size(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB"
