"""The `tune` and `run` commands: they run an unmodified program with its Triton autotuners taken over."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from kernelpick import settings
from kernelpick.cli.common import JsonOption, make_folder, print_json
from kernelpick.decorated.untouched import UNTOUCHED_FILE, read_untouched
from kernelpick.tuning.tune.driver import driver_command
from kernelpick.variants.errors import InputError, KernelpickError

STARTUP = Path(__file__).parent / "startup"

Command = Annotated[
    list[str] | None, typer.Argument(metavar="-- CMD...", help="The program, such as python train.py.")
]
ModelsOption = Annotated[Path | None, typer.Option(metavar="DIR", help="The models folder.")]


def tune(
    command: Command = None,
    models: ModelsOption = None,
    driver: Annotated[str | None, typer.Option(metavar="FILE.py:FN", help="Called with each row.")] = None,
    problems: Annotated[Path | None, typer.Option(metavar="FILE", help="The driver's arguments.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace models, even better ones.")] = False,
    as_json: JsonOption = False,
) -> None:
    from kernelpick.decorated.records import ALL_KEPT_FILE

    if (driver is None) != (problems is None):
        raise InputError("give --driver FILE.py:FN and --problems FILE together")
    if not command and not driver:
        raise InputError("name a program, as in `kernelpick tune -- python train.py`, or give --driver")
    settings.most_tuned_problems()  # refuses a bad value before the program runs
    folder = models.absolute() if models else settings.model_dir()
    with tempfile.TemporaryDirectory(prefix="kernelpick-") as scratch:
        commands = [command] if command else []
        if driver and problems:
            commands.append(driver_command(driver, problems, Path(scratch)))
        make_folder(folder)
        if not os.access(folder, os.W_OK):
            raise InputError(f"cannot write in {folder}; choose another folder with --models")
        (all_kept := Path(scratch, "all-kept")).touch()
        status, untouched = _run_hooked(
            commands, folder, {"KERNELPICK_TUNE": "1", ALL_KEPT_FILE: str(all_kept)}, keep_stdout=as_json
        )
        lost = not all_kept.exists()

    from kernelpick.tuning.tune.finish import finish

    results = finish(folder, force=force)
    if as_json:
        kernels = [each._asdict() for each in results]
        print_json({"models": str(folder), "status": status, "kernels": kernels, "untouched": untouched})
    elif results:
        for kernel, device, timed, new, _, summary in results:
            print(f"{kernel} on {device}: {timed} problem(s), {new} new; {summary}.")
        print(f"The results are in {folder}.")
    elif not (status or lost):
        print("Nothing new: the program called no autotuned kernel on a problem that was yet to be timed.")
        print("To tune an engine, such as those of kp.ops, use `kernelpick sweep`.")
    if lost and not status:
        raise KernelpickError(f"some timings could not be written in {folder}; make room, and tune again")
    raise typer.Exit(status or int(any(each.model == "failed" for each in results)))


def run(command: Command = None, models: ModelsOption = None) -> None:
    if not command:
        raise InputError("name a program, as in `kernelpick run -- python train.py`")
    if models and not models.is_dir():
        raise InputError(f"{models} is not a folder; `kernelpick tune --models {models}` makes it")
    folder = models.absolute() if models else settings.model_dir()
    status, _ = _run_hooked([command], folder, {"KERNELPICK_TUNE": "0"})
    raise typer.Exit(status)


def _run_hooked(
    commands: Sequence[Sequence[str]],
    folder: Path,
    variables: Mapping[str, str],
    *,
    keep_stdout: bool = False,
) -> tuple[int, dict[str, str]]:
    """Run the commands until one fails. Returns its status, and the kernels left to Triton, with reasons."""
    status = 0
    with tempfile.NamedTemporaryFile(prefix="kernelpick-") as report:
        env = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])),
            "KERNELPICK_MODEL_DIR": str(folder),
            **variables,
            UNTOUCHED_FILE: report.name,
        }
        for command in commands:
            status = status or _wait_for(command, env, stdout=2 if keep_stdout else None)
        untouched = read_untouched(Path(report.name))
    for name, reason in untouched.items():
        print(f"kernelpick left {name} to Triton: {reason}", file=sys.stderr)
    return status, untouched


def _wait_for(command: Sequence[str], env: Mapping[str, str], stdout: int | None) -> int:
    """The program's exit status, as a shell would give it."""
    try:
        program = subprocess.Popen(command, env=env, stdout=stdout, close_fds=False)
    except OSError as error:
        hint = f"try `python {command[0]}`" if command[0].endswith(".py") else "check its name and PATH"
        raise InputError(f"cannot run {command[0]}: {error.strerror}; {hint}") from None

    def pass_on(number: int, frame: object) -> None:
        # A terminal sends Ctrl-C to the program too, and a second would cut its clean-up short.
        if number != signal.SIGINT or not _in_foreground():
            program.send_signal(number)

    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            restore.callback(signal.signal, number, signal.signal(number, pass_on))
        status = program.wait()
    return status if status >= 0 else 128 - status


def _in_foreground() -> bool:
    with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
