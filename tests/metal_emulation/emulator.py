"""Putting the emulation in the place of `mx.fast.metal_kernel` for the length of a call."""

from dataclasses import replace
from functools import partial

import mlx.core as mx
import pytest

from tests.metal_emulation import program
from tests.metal_emulation.export import export


def emulate(call, fault=None):
    """Return `call()`, with every Metal kernel that it creates and launches run on the CPU.

    `fault` is a pair of texts: the first is replaced by the second in the kernels' source.
    """
    _need_compiler()
    return _intercept(call, program.execute, fault)[0]


def exported(call, fault=None):
    """The generated sources of the kernels that `call` launches. None runs: their outputs are zeros."""
    return _intercept(call, lambda launch: [mx.zeros(*output) for output in launch.outputs], fault)[1]


def precompile(calls):
    """Compile the kernels of many calls together, which is far quicker than one at a time."""
    if not program.compiler_missing():
        program.build([source for call in calls for source in exported(call)])


def _need_compiler():
    if reason := program.compiler_missing():
        pytest.skip(reason)


def _intercept(call, execute, fault):
    make, sources, planted = mx.fast.metal_kernel, [], []

    def launch(kernel, input_names, header, strided, **arguments):
        traced = export(kernel, input_names, header, arguments)
        sources.append(traced.source)
        return execute(replace(traced, strided=strided))

    def make_emulated(name, input_names, output_names, source, header="", **options):
        if fault:
            planted.append(fault[0] in header + source)
            source, header = source.replace(*fault), header.replace(*fault)
        kernel = make(name, input_names, output_names, source, header, **options)
        return partial(launch, kernel, input_names, header, not options.get("ensure_row_contiguous", True))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx.fast, "metal_kernel", make_emulated)
        # An emulated launch needs its inputs' values, which a trace does not have.
        patch.setattr(mx, "compile", lambda function: function)
        result = call()
    assert sources, "no kernel was launched: create it inside the call, and do not cache it"
    assert not fault or any(planted), f"no kernel's source holds {fault[0]!r}"
    return result, sources
