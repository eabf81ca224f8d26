"""The version of a stored file: a plan, or anything that the layers above keep."""

from kernelpick.variants.errors import InputError, NewerFormatError


def check_format(what: object, found: object, ours: int) -> None:
    if type(found) is not int or found < 1:
        raise InputError(f"{what} is damaged: its format is {found!r}")
    if found > ours:
        raise NewerFormatError(
            f"{what} has format {found}; this kernelpick reads format {ours}, so upgrade it"
        )
