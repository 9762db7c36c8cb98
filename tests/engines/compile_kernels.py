"""Compile each launch of the CUDA engines for one GPU architecture, without a GPU.

python -m tests.engines.compile_kernels 90
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.engines.checks import fused_ensemble, lively_network, network_inputs, random_tile
from xchm.engines.cuda.fused_convlstm import fused_forward

CPU, WHOLE = torch.device("cpu"), (slice(0, 2), slice(0, 2))
TYPES = {torch.float16: "*fp16", torch.float32: "*fp32", torch.int32: "*i32", torch.int16: "*i16"}
TYPES[torch.int8] = "*i8"


def compile_instead(kernel, *arguments, grid, warmup, **options):
    types, constants, alignment = {}, {}, {}
    for place, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            types[parameter.name] = "constexpr"
            constants[parameter.name] = parameter.name == "PTX" or value
        elif torch.is_tensor(value):
            types[parameter.name] = TYPES[value.dtype]
            alignment[place,] = [["tt.divisibility", 16]]
        else:
            types[parameter.name] = "i32"
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    done = triton.compile(ASTSource(kernel, types, constants, alignment), target, options)
    found = {"name": done.name, "shared": done.metadata.shared, "mma": "mma" in done.asm["ptx"]}
    print(json.dumps(found))


if __name__ == "__main__":
    triton.JITFunction.run = compile_instead
    tile, scalings = random_tile(1, 13, 2, 2)
    for architecture in "convlstm", "attention":
        networks = [lively_network(13, 0, architecture)]
        fused_ensemble(networks, scalings, CPU)(tile, WHOLE)
    TYPES[torch.float16] = "*bf16"
    fused_forward(lively_network(13, 0), *network_inputs(tile, scalings)).sum().backward()
