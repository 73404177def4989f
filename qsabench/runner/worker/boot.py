"""A worker's entry point: `boot.py CHANNEL STACKS [CORE CORE]`, file descriptors and the cores to pin to.

It is run by path, so that the worker is this very copy of qsabench whatever else the path offers.
"""

import contextlib
import faulthandler
import importlib.util
import os
import resource
import signal
import sys
from pathlib import Path


def main() -> None:
    channel, stacks, *cores = map(int, sys.argv[1:])
    # Libraries size their thread pools by the cores that they see when they are imported.
    if cores:
        _pin(cores[0])
    for descriptor in (channel, stacks):
        os.set_inheritable(descriptor, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)

    if "qsabench" not in sys.modules:
        spec = importlib.util.spec_from_file_location("qsabench", Path(__file__).parents[2] / "__init__.py")
        assert spec and spec.loader
        sys.modules["qsabench"] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
    from qsabench.runner.worker.serve import serve

    # A missing back end is reported in the reply to the first request.
    with contextlib.suppress(ImportError, RuntimeError):
        importlib.import_module("numpy")
        importlib.import_module("mlx.core").device_info()
    if cores:
        _pin(cores[1])
    serve(channel)


def _pin(core: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            for thread in Path("/proc/self/task").iterdir():
                os.sched_setaffinity(int(thread.name), {core})


if __name__ == "__main__":
    main()
