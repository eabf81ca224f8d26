import pytest

from kernelpick.cache import Cache
from kernelpick.jit.compiler import Compiler


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    compiler = Compiler(Cache(tmp_path_factory.mktemp("binaries")), timeout=120)
    yield compiler
    compiler.interrupt()
