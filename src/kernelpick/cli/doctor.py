"""The `doctor` command."""

from kernelpick.cli.common import JsonOption, print_json
from kernelpick.variants.errors import KernelpickError


def doctor(as_json: JsonOption = False) -> None:
    """Check the GPU, compilers, cache and models, and say what to do about each gap."""
    from kernelpick.cli.diagnosis import diagnose

    findings = diagnose()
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
