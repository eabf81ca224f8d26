"""Spares each Python of the suite some work of the collector and of Triton's interpreter. No result changes.

conftest.py runs this file, and puts its folder on the path of the processes that tests start.
"""

import gc
import sys
from importlib.machinery import PathFinder


class Watcher:
    def find_spec(self, name, path, target=None):
        if name == "triton":  # no later, or its bindings would report leaks at exit
            gc.freeze()  # collecting torch's objects at exit takes half a second
        if name != "triton.runtime.interpreter" or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: execute(module) or quicken(module)
        return spec


def quicken(interpreter):
    # It would compute whether each integer overflows, for an assertion that it leaves out.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)

    # It would patch the whole language again at each call of a helper.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if (module := id(function.__globals__)) not in patched:
            patched[module] = patch(function)
        return patched[module]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


gc.set_threshold(50_000)
sys.meta_path.insert(0, Watcher())
