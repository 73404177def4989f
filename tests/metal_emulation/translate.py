"""From MLX's generated Metal to a C++ file."""

import re

from tests.metal_emulation import rules
from tests.metal_emulation.errors import EmulationError

_INCLUDES = {
    "metal_stdlib": "metal.h",
    "metal_atomic": "metal.h",
    "metal_simdgroup": "metal.h",
    "metal_simdgroup_matrix": "simdgroup_matrix.h",
    "metal_tensor": "tensor.h",
    "MetalPerformancePrimitives/MetalPerformancePrimitives.h": "mpp.h",
}
INSTANTIATION = re.compile(r"\ntemplate \[\[host_name.* decltype\((.*?)\) .*")
_PARAMETER = re.compile(r"^  (.*) (\w+) \[\[(buffer\(\d+\)|\w+)\]\]", re.MULTILINE)
GROUP_VARIABLE = re.compile(r"\bthreadgroup\s+([\w:<>, ]+?)\s+(\w+)\s*((?:\[[^\]]*\])*)\s*;")


def buffer_names(source):
    """The kernel's buffer parameters, in order."""
    return [name for _, name, binding in _PARAMETER.findall(source.kernel) if binding.startswith("buffer")]


def translate(sources):
    """One file for kernels that share a header, with ENTRIES in their order."""
    for source in sources:
        rules.enforce(source.header + INSTANTIATION.sub("", source.kernel))
    header = re.sub(r"#include <(.*)>", _include, rules.without_comments(sources[0].header))
    entries = ", ".join(f"entry_{index}" for index in range(len(sources)))
    return "\n".join(
        [
            '#include "metal.h"',
            _without_spaces(header),
            *(_kernel(source, index) for index, source in enumerate(sources)),
            f"const emulation::Entry emulation::ENTRIES[] = {{{entries}}};\n",
        ]
    )


def _include(found):
    if found[1] not in _INCLUDES:
        raise EmulationError(f"error: the model has no <{found[1]}>")
    return f'#include "{_INCLUDES[found[1]]}"'


def _kernel(source, index):
    instance = INSTANTIATION.search(source.kernel)
    text = rules.without_comments(INSTANTIATION.sub("", source.kernel))
    arguments = ", ".join(_argument(*parameter) for parameter in _PARAMETER.findall(text))
    text = GROUP_VARIABLE.sub(
        r"using \2_type = \1\3; auto& \2 = *static_cast<\2_type*>("
        r"emulation::group_memory(__LINE__, sizeof(\2_type), alignof(\2_type)));",
        re.sub(r"\[\[.*?\]\]", "", text),
    )
    call = f"{instance[1] if instance else source.name}({arguments});"
    entry = f"static void entry_{index}(void** buffers, const emulation::Position& at) {{ {call} }}"
    # Two sources can have one name, as when only their bodies differ.
    return _without_spaces(f"{text}\n{entry}").replace(source.name, f"kernel_{index}")


def _argument(kind, name, binding):
    if not binding.startswith("buffer"):
        return f"at.{name}"
    pointer = f"static_cast<{kind[:-1]}*>(buffers[{binding[7:-1]}])"
    return f"*{pointer}" if kind.endswith("&") else pointer


def _without_spaces(code):
    # A pointer into constant memory becomes volatile, so that it does not convert to any other pointer.
    code = re.sub(r"\bconstant(?=\s+(?:const\s+)?[\w:]+(?:<[^;(){}]*?>)?\s*[*&])", "volatile", code)
    return re.sub(r"#pragma clang loop.*", "", re.sub(rules.SPACE, "", code))
