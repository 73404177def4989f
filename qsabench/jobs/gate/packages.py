"""`--base-with`: other versions of packages for the base, in scratch space."""

import json
import os
import re
import subprocess
from collections.abc import Container, Sequence
from importlib import metadata
from pathlib import Path

from qsabench.base.errors import InputError

_BACK_ENDS = ("mlx-metal", "mlx-cpu", "mlx-cuda-12", "mlx-cuda-13")
_PRINT_PATH = "import json, sys; print(json.dumps(sys.path))"


def install(requirements: Sequence[str], python: str, folder: Path) -> Path:
    """Install `requirements` in `folder`, and give the folder to put first on the path of `python`.

    pip works in a virtual environment that also sees the user's. So it adds only the dependencies that are
    missing or do not fit, and it never removes what lies outside.
    """
    for each in requirements:
        if not each.strip() or each.lstrip().startswith("-"):
            raise InputError(
                f"--base-with {each!r}: give a requirement, such as mlx==0.32.4, or a wheel's path."
            )
    theirs: list[str] = json.loads(_run(python, "-P", "-c", _PRINT_PATH).splitlines()[-1])
    has_pip = any(Path(entry, "pip").is_dir() for entry in theirs)
    _run(python, "-P", "-m", "venv", *(["--without-pip"] if has_pip else []), str(folder))
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "theirs.pth").write_text("\n".join(theirs), encoding="utf-8")

    def pip(*arguments: str) -> None:
        options = ("--quiet", "--no-input", "--no-user", "--no-warn-conflicts", "--disable-pip-version-check")
        program = (str(folder / "bin" / "python"), "-P", "-m", "pip", "install")
        _run(*program, *options, f"--prefix={folder}", *arguments, PYTHONPATH="", PIP_TARGET="")

    # Forced, because a build of one's own may have the version number of the one that is installed.
    pip("--ignore-installed", "--no-deps", *requirements)
    pip(*requirements)
    if partners := _mlx_partners(_installed([str(packages)]), _installed(theirs)):
        pip("--ignore-installed", *partners)
    return packages


def _mlx_partners(added: dict[str, metadata.Distribution], before: Container[str]) -> list[str]:
    """MLX finds its back end's library beside itself, so the two must be in one folder, at one version."""
    if back_end := next((added[name] for name in _BACK_ENDS if name in added), None):
        # The same holds for NVIDIA's libraries, which only a forced install brings along.
        wanted = [f"{back_end.name}=={back_end.version}"] if "cuda" in back_end.name else []
        return wanted + ([] if "mlx" in added else [f"mlx=={back_end.version}"])
    pins = (each.partition(";")[0].strip() for each in ("mlx" in added and added["mlx"].requires) or [])
    return list(
        {pin for pin in pins for name in _BACK_ENDS if name in before and re.match(rf"{name}\b", pin)}
    )


def _installed(path: list[str]) -> dict[str, metadata.Distribution]:
    return {(each.name or "").lower().replace("_", "-"): each for each in metadata.distributions(path=path)}


def _run(*command: str, **variables: str) -> str:
    done = subprocess.run(
        command, env=os.environ | variables, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if done.returncode:
        cause = "\n".join((done.stderr or done.stdout).strip().splitlines()[-6:])
        raise InputError(
            f"--base-with could not install its packages:\n{cause}\n"
            "Check the requirement, or install it in another environment and use --base-python."
        )
    return done.stdout
