"""Finding a pointer in the wrong address space, which the emulation cannot: it erases them all.

Clang parses the exported source as C++ for OpenCL, which has the same four spaces under other names.
"""

import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.metal_emulation import rules
from tests.metal_emulation.translate import GROUP_VARIABLE, INSTANTIATION

_OPTIONS = ["-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-target", "spir64", "-fsyntax-only", "-w"]
# Names that OpenCL reserves and Metal does not.
_RESERVED = r"\b(?:global|local|generic|pipe|read_only|write_only|read_write)\b"


def clang():
    """The command, or None. The `ziglang` package has one for machines without their own."""
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "clang"]
    # Apple's own need not know C++ for OpenCL, and a Mac has the real compiler.
    return ["clang"] if sys.platform != "darwin" and shutil.which("clang") else None


def errors(sources):
    """What clang says against sources that share a header. Empty if nothing."""
    parts = [re.sub(r"#include <.*>", "", sources[0].header), *map(_kernel, sources, range(len(sources)))]
    text = re.sub(_RESERVED, r"\g<0>_", rules.without_comments("\n".join(parts)))
    command = [*clang(), *_OPTIONS, "-include", str(Path(__file__).with_suffix(".h")), "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=300)
    return done.stderr or (f"exit status {done.returncode}" if done.returncode else "")


def _kernel(source, index):
    instance = INSTANTIATION.search(source.kernel)
    text = re.sub(r"\[\[.*?\]\]", "", rules.without_comments(INSTANTIATION.sub("", source.kernel)))
    # Only an OpenCL kernel may declare such a variable, and that cannot be a template.
    text = GROUP_VARIABLE.sub(
        r"using \2_type = \1\3; threadgroup \2_type& \2 = *static_cast<threadgroup \2_type*>(nullptr);", text
    )
    if instance:
        text += f"\ntemplate decltype({instance[1]}) {instance[1]};"
    return f"namespace source_{index} {{\n{text}\n}}"
