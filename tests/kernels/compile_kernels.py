"""Compiles each kernel launch of small networks for NVIDIA GPUs, without one. Prints a JSON list.

A program of its own, because the other tests load the kernels into Triton's interpreter.
"""

import json
import sys

import torch
from densenet_cases import build_densenet, compute_results, draw_visible_patches
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from echo_pretrain.kernels.backend import enable_triton
from echo_pretrain.kernels.conv3d import FullConv, UpConv


class OfflineDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def launch_densenet_kernels(dtype):
    """One block of DenseNet-121's widths. Gray patches in bf16, and color frames in fp32."""
    channels = 1 if dtype == torch.bfloat16 else 3
    encoder = build_densenet(32, (1,), channels)
    pixels = torch.rand(2, channels, 16, 16)
    visible = draw_visible_patches(2, 4, 2)
    if dtype == torch.bfloat16:
        compute_results(encoder, pixels, lambda net, pixels: [net.patches(pixels, visible, 8)])
    else:
        compute_results(encoder, pixels, lambda net, pixels: net.stages(pixels))


def launch_video_kernels():
    layers = [FullConv(1, 8), UpConv(8, 8), FullConv(8, 1, normalise=True)]
    torch.nn.Sequential(*layers)(torch.rand(1, 1, 2, 4, 4)).sum().backward()


def main():
    driver.set_active(OfflineDriver(int(sys.argv[1])))
    compiled = []
    run = JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **options):
        binary = run(kernel, *arguments, grid=grid, warmup=True, **options)
        compiled.append(
            {
                "name": f"{kernel.fn.__module__}.{kernel.__name__}",
                "shared_memory": binary.metadata.shared,
                "has_product": "tt.dot" in binary.asm["ttir"],
                "uses_tensor_cores": "mma" in binary.asm["ptx"],
                "uses_atomics": "tt.atomic" in binary.asm["ttir"],
            }
        )

    JITFunction.run = compile_only
    with enable_triton():
        for dtype in (torch.bfloat16, torch.float32):
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
                launch_densenet_kernels(dtype)
                launch_video_kernels()
    print(json.dumps(compiled))


if __name__ == "__main__":
    main()
