"""Compiles, with no card, the launches that the CUDA back end would make on one. Prints a line for each."""

import json
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from kvroute_worker.engines.torch_engine.backends.base import PagedModel, PassLimits
from kvroute_worker.engines.torch_engine.backends.cuda.attention import GpuProperties, KernelBatch
from kvroute_worker.engines.torch_engine.backends.cuda.backend import CudaBackend
from kvroute_worker.engines.torch_engine.backends.cuda.inputs import PassShape
from kvroute_worker.memory.pool import BlockLayout, Pool

# An A100 and an H100, by NVIDIA's table of compute capabilities.
GPUS = {80: GpuProperties(108, 163 << 10), 90: GpuProperties(132, 227 << 10)}
# (compute capability, head size, window, int8, dtype)
CASES = [(90, 128, None, False, torch.bfloat16), (80, 48, 512, True, torch.float16)]


def compile_launches(sm, head_size, window, int8, dtype):
    target, card, run = GPUTarget("cuda", sm, 32), GPUS[sm], JITFunction.run
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: sm, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )

    def only_compile(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        sizes = {"cubin_bytes": len(kernel.asm["cubin"]), "shared_bytes": kernel.metadata.shared}
        case = {"sm": sm, "kernel": kernel.name, "case": f"{head_size} {dtype} int8={int8}"}
        print(json.dumps(case | sizes | {"shared_limit": card.shared_bytes}), flush=True)

    layout = BlockLayout((1, 16, 2, 8, head_size), torch.int8 if int8 else dtype, scaled=int8)
    pool, model = (
        Pool(layout, 4, torch.device("cpu")),
        PagedModel(SimpleNamespace(dtype=dtype), [], 32, 64, 64),
    )
    backend = CudaBackend(model, pool, PassLimits(2048, 256), card)
    states = [torch.empty(1, 2048, n, head_size, dtype=dtype).transpose(1, 2) for n in (32, 8, 8)]
    JITFunction.run = only_compile
    KernelBatch(backend.inputs, PassShape(2048, True), [], pool, [window], backend.tiling).attend(
        *states, 0.1
    )
    backend.add_noise(torch.empty(2, 128256), torch.zeros(2, dtype=torch.int64))
    JITFunction.run = run


if __name__ == "__main__":
    for case in CASES:
        compile_launches(*case)
