"""A worker's entry point: `boot.py ours|theirs CHANNEL STACKS`.

It is run by path, so that the harness is this very copy of qsabench whatever the interpreter has installed.
With `theirs`, the kernels come from that installed copy. Then follow two file descriptors.
"""

import contextlib
import faulthandler
import importlib.util
import os
import resource
import signal
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

# The harness needs these, and an environment that was made for an earlier qsabench may lack them.
_PLUMBING = ("lazy_loader", "ml_dtypes", "platformdirs", "safetensors", "wrapt", "xxhash")


class _Lender:
    """Finds the harness's plumbing on the command's own path, if this interpreter has none."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        lent = os.environ.get("QSABENCH_LENT_PATH")
        return PathFinder.find_spec(name, lent.split(os.pathsep)) if lent and name in _PLUMBING else None


def main() -> None:
    channel, stacks = map(int, sys.argv[2:])
    for descriptor in (channel, stacks):
        os.set_inheritable(descriptor, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)

    installed = _installed_copy() if sys.argv[1] == "theirs" else None
    _import_harness()
    try:
        from qsabench.worker.own_tree import use_kernels_of
        from qsabench.worker.service import serve
    except ModuleNotFoundError as error:
        sys.exit(str(error))

    if installed and installed.origin:
        use_kernels_of(Path(installed.origin).parent)
    # A missing back end is reported in the reply to the first request.
    with contextlib.suppress(ImportError, RuntimeError):
        importlib.import_module("mlx.core").device_info()
    serve(channel, stacks)


def _import_harness() -> None:
    sys.meta_path.append(_Lender())
    spec = importlib.util.spec_from_file_location("qsabench", Path(__file__).parents[1] / "__init__.py")
    assert spec and spec.loader
    sys.modules["qsabench"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


def _installed_copy() -> ModuleSpec | None:
    """This interpreter's own qsabench, also where the PYTHONPATH that found the harness would hide it."""
    inherited, ours = os.environ.get("PYTHONPATH", "").split(os.pathsep), Path(__file__).parents[2]
    hiding = [
        Path(each).resolve() for each in inherited if Path(each).is_dir() and ours.samefile(each or ".")
    ]
    path = [entry for entry in sys.path if Path(entry).resolve() not in hiding]
    return PathFinder.find_spec("qsabench", path) or importlib.util.find_spec("qsabench")


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # `multiprocessing` runs this file again in each process that it spawns.
    _import_harness()
    importlib.import_module("qsabench.worker.loading").prepare_child()
