"""Plant mistakes in the DDPM example's port, and see whether `--against` names the right module.

    python benchmarks/port_mistakes.py --out results/cpu-port-mistakes.json

It needs torch and diffusers.
"""

import argparse
import json
import tempfile
from pathlib import Path

from qsabench.case.case import resolve
from qsabench.suites.model import model_benchmarks

EXAMPLE = Path(__file__).parents[1] / "examples" / "ddpm"
# Each mistake's right text, its wrong one, and the first module that it makes wrong.
MISTAKES = {
    "none": ("", "", None),
    "epsilon": ("eps=1e-6", "eps=1e-5", "down_blocks.0.resnets.0.norm1"),
    "activation": ("self.linear_2(nn.silu(", "self.linear_2(nn.gelu(", "time_embedding"),
    "padding": ("padding=(0, 1)", "padding=(1, 0)", "down_blocks.0.downsamplers.0.conv"),
    "frequencies": ("/ (half - 1)", "/ half", "time_proj"),
    "attention scale": ("x.shape[-1] ** -0.5", "64**-0.5", "down_blocks.1.attentions.0"),
    "groups": ("pytorch_compatible=True", "pytorch_compatible=False", "down_blocks.0.resnets.0.norm1"),
    "upsampling": (
        "mx.repeat(mx.repeat(x, 2, axis=1), 2, axis=2)",
        "mx.tile(x, (1, 2, 2, 1))",
        "up_blocks.0.upsamplers.0",
    ),
}


def remark_on(port: Path) -> str | None:
    settings = {"model": f"{port}:build", "against": f"{EXAMPLE / 'original.py'}:build"}
    (benchmark,) = model_benchmarks(settings)
    case = benchmark(**settings)
    ((_, entry),) = case.entries()
    return resolve(entry, case.inputs).warning


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    options, found = parser.parse_args(), {}
    source = (EXAMPLE / "port.py").read_text()
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, (right, wrong, module)) in enumerate(MISTAKES.items()):
            assert right in source
            (port := Path(folder, f"port{number}.py")).write_text(source.replace(right, wrong))
            remark = remark_on(port)
            is_right = f"a bad output is {module} (" in (remark or "") if module else remark is None
            found[name] = {"expected": module, "is_right": is_right, "remark": remark}
            print(f"{name}: {'right' if is_right else 'WRONG'}. {remark}", flush=True)
    if options.out:
        options.out.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
