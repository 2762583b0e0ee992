"""Every kernel compiles for an A100 (sm_80) and an H100 (sm_90). That needs no GPU."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import environment

import echo_pretrain.kernels

KERNEL_DIRECTORY = Path(echo_pretrain.kernels.__file__).parent
# Bytes for one program. The limit for sm_80 is that of sm_86 and sm_89 cards, which have the least.
SHARED_MEMORY_LIMITS = {80: 99 * 1024, 90: 227 * 1024}


def list_kernels():
    """The functions of each kernel module that no other function in it calls."""
    for path in KERNEL_DIRECTORY.rglob("*_kernels.py"):
        module = ".".join(path.relative_to(KERNEL_DIRECTORY.parents[1]).with_suffix("").parts)
        nodes = list(ast.walk(ast.parse(path.read_text())))
        called = {getattr(node.func, "id", None) for node in nodes if isinstance(node, ast.Call)}
        defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        yield from (f"{module}.{name}" for name in defined - called)


@pytest.mark.parametrize("capability", SHARED_MEMORY_LIMITS)
def test_every_kernel_compiles_without_atomics(capability):
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    variables = environment() | {"TRITON_INTERPRET": "0"}
    kernels = json.loads(subprocess.check_output(command, env=variables, timeout=900))
    assert {kernel["name"] for kernel in kernels} == set(list_kernels())
    for kernel in kernels:
        assert kernel["shared_memory"] <= SHARED_MEMORY_LIMITS[capability], kernel
        assert kernel["uses_tensor_cores"] == kernel["has_product"], kernel
        assert not kernel["uses_atomics"], kernel
