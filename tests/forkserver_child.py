"""The child side of `run_in_subprocess` and `run_python_preloaded` in `tests.support`.

This module does not import pestzoo, so that the code under test is the first to import it.
"""

import os
import runpy
import sys
import types
from pathlib import Path

from tests.fast_loading import use_fast_initialization


def call_with_redirected_output(function, arguments, cwd, environment, stdout_path, stderr_path):
    """Adopt the caller's working directory and environment, then call `function(*arguments)`."""
    os.chdir(cwd)
    if get_hub_variables(environment) != get_hub_variables(os.environ):
        # huggingface_hub reads its variables on import, and timm keeps references to its functions.
        for name in list(sys.modules):
            if name.partition(".")[0] in ("huggingface_hub", "timm"):
                del sys.modules[name]
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    for stream, path in ((sys.stdout, stdout_path), (sys.stderr, stderr_path)):
        with path.open("wb") as file:
            os.dup2(file.fileno(), stream.fileno())
    function(*arguments)


def get_hub_variables(environment):
    """Return the entries of `environment` that configure huggingface_hub."""
    return {name: value for name, value in environment.items() if name.startswith("HF_")}


def run_as_main(*arguments):
    """Emulate `python -c CODE ...`, `python -m MODULE ...` or `python SCRIPT ...`."""
    match arguments:
        case ("-c", code, *script_arguments):
            sys.argv = ["-c", *script_arguments]
            sys.path.insert(0, "")
            module = sys.modules["__main__"] = types.ModuleType("__main__")
            exec(compile(code, "<string>", "exec"), vars(module))
        case ("-m", module_name, *script_arguments):
            sys.argv = ["-m", *script_arguments]
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(module_name, run_name="__main__", alter_sys=True)
        case (script, *_):
            sys.argv = list(arguments)
            sys.path.insert(0, str(Path(script).resolve().parent))
            runpy.run_path(script, run_name="__main__")


def run_with_fast_initialization(code):
    """Emulate `python -c CODE`, without the cost of initializing weights that are then loaded."""
    with use_fast_initialization():
        run_as_main("-c", code)
