"""Finding and parsing descriptor files, with errors that name the file and the place in it."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar
from uuid import UUID

from pydantic import ValidationError

from kernelpick.variants.descriptors.schema import SCHEMAS, Descriptor
from kernelpick.variants.errors import InputError

MAX_FILE_BYTES = 64 * 2**20

D = TypeVar("D", bound=Descriptor)
_COMMENT_OUTSIDE_STRINGS = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)


@dataclass(frozen=True)
class Place:
    """A file, and a JSON path within it."""

    file: Path
    path: str = ""

    def __truediv__(self, step: str | int) -> "Place":
        joined = f"{self.path}[{step}]" if isinstance(step, int) else f"{self.path}.{step}".lstrip(".")
        return Place(self.file, joined)

    def fault(self, message: str) -> InputError:
        return InputError(f"{self.file}: {self.path}: {message}" if self.path else f"{self.file}: {message}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Errors raised inside are reported at this place."""
        try:
            yield
        except InputError as error:
            raise self.fault(str(error)) from None


@dataclass(frozen=True)
class Found(Generic[D]):
    descriptor: D
    place: Place


class Folder:
    """Every descriptor under a folder, by type and id."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise InputError(f"{root} is not a folder")
        self.root = root
        self._found: dict[tuple[type, UUID], Found[Any]] = {}
        for file in sorted(root.rglob("*.json")):
            schema = SCHEMAS.get(Path(file.stem).suffix.removeprefix("."))
            if schema:
                self._add(validate(schema, read_json(file), Place(file)))

    def _add(self, found: Found[Any]) -> None:
        first = self._found.setdefault((type(found.descriptor), found.descriptor.id), found)
        if first.descriptor != found.descriptor:
            raise (found.place / "id").fault(f"{first.place.file} has the same id; give one a new UUID")

    def all(self, schema: type[D]) -> list[Found[D]]:
        return [found for (kind, _), found in self._found.items() if kind is schema]

    def get(self, schema: type[D], wanted: UUID | str, asker: Place) -> Found[D]:
        try:
            return self._found[schema, UUID(str(wanted))]
        except (KeyError, ValueError):
            suffix = schema.__name__.lower()
            raise asker.fault(f"no *.{suffix}.json under {self.root} has the id {wanted}") from None


def validate(schema: type[D], data: Any, place: Place) -> Found[D]:
    try:
        return Found(schema.model_validate(data), place)
    except ValidationError as error:
        first = error.errors()[0]
        for step in first["loc"]:
            place /= step
        if first["type"] == "missing":
            raise place.fault("this key is required") from None
        if first["type"] == "value_error":
            raise place.fault(str(first["ctx"]["error"])) from None
        wanted = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise place.fault(f"{wanted}; found {json.dumps(first['input'])[:80]}") from None


def read_json(file: Path) -> Any:
    """JSON as hipDNN reads it: comments are allowed, repeated keys are not."""
    place = Place(file)

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            keys = sorted(key for key, _ in pairs)
            repeated = next(key for index, key in enumerate(keys[1:]) if key == keys[index])
            raise ValueError(f"the key {repeated!r} appears twice in one object; remove one")
        return result

    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"a descriptor may be at most {MAX_FILE_BYTES >> 20} MiB")
        data = file.read_bytes()
        text = data.decode(json.detect_encoding(data))
        if "//" in text or "/*" in text:
            # Comments become blanks, so that lines and columns in errors stay right.
            text = _COMMENT_OUTSIDE_STRINGS.sub(lambda part: part[1] or re.sub(".", " ", part[0]), text)
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise place.fault(f"line {error.lineno}, column {error.colno}: invalid JSON: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise place.fault(f"byte {error.start} is not valid text; save the file as UTF-8") from None
    except RecursionError:
        raise place.fault("the JSON is nested too deeply") from None
    except OSError as error:
        raise place.fault(f"cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise place.fault(str(error)) from None
