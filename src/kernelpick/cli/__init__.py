"""The command line. Only the command that runs is imported, so that `--help` answers at once."""

import io
import os
import sys
import warnings
from pkgutil import resolve_name
from typing import Annotated, Any

import typer

from kernelpick import __version__
from kernelpick.cli.common import printable_lines
from kernelpick.variants.errors import InputError, KernelpickError

# Each command's `module:function` in this package, and its help.
COMMANDS = {
    "demo": ("demo:run", "Pick, compile and check the GEMMs of Llama 3 8B, on whatever hardware is here."),
    "doctor": ("doctor:doctor", "Check the GPU, compilers, cache and models, and say how to fix each gap."),
    "new": ("exchange:new", "Write a small function template and engine, to start your own from."),
    "validate": ("catalog:validate", "Report every fault. Of all the code, only a template's file is run."),
    "expand": ("catalog:expand", "List an engine's variants, with their ids."),
    "explain": ("catalog:explain", "Show which variant wins a problem, and why."),
    "compile": ("catalog:compile", "Write the winner's code objects (.hsaco or .cubin), one per launch."),
    "sweep": ("sweep:sweep", "Measure an engine's variants within a budget, then fit and install a model."),
    "calibrate": ("sweep:calibrate", "Sweep the shipped corpus, and install this GPU's model of any kernel."),
    "bringup": (
        "sweep:bringup",
        "Check every engine on this GPU, calibrate it, and sweep the engines.",
    ),
    "fit": ("models:fit", "Fit a model to timings. It replaces an existing model only if it is no worse."),
    "rank": ("models:rank", "Write the chosen row of each problem."),
    "evaluate": ("models:evaluate", "Score picks on problems the model never saw, beside simpler pickers."),
    "export": ("exchange:export", "Write variants for hipDNN, or a decorated kernel as an engine."),
    "import": ("exchange:import_configs", "Turn tuned configs into grid_variants and known winners."),
    "bundle": ("caches:bundle", "Compile all that given problems need into a read-only bundle, with no GPU."),
    "tune": ("programs:tune", "Time a program's autotuned kernels at their live calls, and install models."),
    "run": ("programs:run", "Run a program with its autotuned kernels picked by what `tune` learned."),
    "cache": ("caches:cache", "List, verify or clear the cache, and look into bundles."),
}


def _app(args: list[str]) -> typer.Typer:
    """The commands that `args` does not name are placeholders, for the help and for suggestions."""
    app = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback()(_top)
    named = next((each for each in args if not each.startswith("-")), None)
    for name, (home, summary) in COMMANDS.items():
        command = resolve_name(f"{__name__}.{home}") if name == named else lambda: None
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, help=summary)
        else:
            # Options after a program's name are the program's, with or without `--`.
            context = {"allow_interspersed_args": name not in ("tune", "run")}
            app.command(name, help=summary, context_settings=context)(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Pick the fastest GPU kernel variant in microseconds, and compile only that one."""


def _show_warning(message: Warning | str, *where: Any) -> None:
    print(printable_lines(f"warning: {message}"), file=sys.stderr)


def main(args: list[str] | None = None) -> None:
    """Exits with 0 on success, 1 when the work failed, and 2 on bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the locale's encoding
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning  # type: ignore[assignment]
        try:
            _app(sys.argv[1:] if args is None else args)(args, prog_name="kernelpick")
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        except (KernelpickError, OSError) as error:
            print(printable_lines(f"error: {error}"), file=sys.stderr)
            sys.exit(2 if isinstance(error, InputError) else 1)
