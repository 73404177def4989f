"""The errors of a result of the DDPM example, worked out again by a plain script with scikit-image.

    python benchmarks/lossy_ddpm.py results/cpu-lossy-ddpm.json

It repeats seed 0, whose noise the example gives, and exits 1 if any figure differs.
"""

import argparse
import importlib
import json
import sys
from pathlib import Path

import numpy as np
from skimage import metrics

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "ddpm"))
port = importlib.import_module("port")


def steps_of(patch=None, **keywords):
    model, inputs = port.build()
    patched = importlib.import_module(patch).patch(model, **keywords) if patch else None
    return [np.array(each) for each in port.sample(model if patched is None else patched, *inputs)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("result", type=Path)
    trials = json.loads(parser.parse_args().result.read_text())["trials"]
    control, agrees = steps_of(), True
    for trial in trials:
        stored, steps = trial["quality"]["by_seed"][0], steps_of(trial["variant"], **trial["params"])
        errors = list(map(metrics.normalized_root_mse, control, steps))
        psnr = metrics.peak_signal_noise_ratio(control[-1], steps[-1])
        gap = np.abs(np.subtract(errors, stored["by_step"])).max()
        print(f"{trial['id']}: {stored['psnr_db']:.4f} dB, here {psnr:.4f} dB; errors differ by {gap:.1e}")
        agrees &= np.allclose([*errors, psnr], [*stored["by_step"], stored["psnr_db"]], rtol=1e-5)
    sys.exit(0 if agrees else 1)


if __name__ == "__main__":
    main()
