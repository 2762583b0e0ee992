"""One optimised group on DeepSpeed, behaving the same on every ZeRO stage.

All that depends on DeepSpeed's internals is here, and tests/engine/test_zero.py pins it.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, product
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils as zero_state
from torch import Tensor, nn
from torch.nn import functional as F

from echo_pretrain.engine.config import Config
from echo_pretrain.engine.vectors import Vectors, join
from echo_pretrain.methods.base import backpropagate

MOMENTS = ("exp_avg", "exp_avg_sq")
BUCKET = 25_000_000  # elements; the default reserves 2 GB

deepspeed.utils.logger.setLevel(logging.ERROR)
# DeepSpeed calls collectives by names that torch has deprecated, which would print at every step.
warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
# On a CPU this op would be compiled at the first start, for 70 s.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def whole(module: nn.Module) -> AbstractContextManager[object]:
    return deepspeed.zero.GatheredParameters(list(module.parameters()))


class Group:
    def __init__(
        self,
        module: nn.Module,
        config: Config,
        precision: str,
        lr_scale: Callable[[str], float],
        flatten: bool,
    ) -> None:
        """`flatten` hands DeepSpeed a few long vectors in place of the parameters."""
        optim, self._stage = config.optim, config.zero.stage
        # DeepSpeed clips with a pass for each parameter, and waits for the device several times to do it.
        self._clips_itself, self._clip = self._stage < 3 and not config.zero.offload, optim.clip
        kinds: dict[tuple[float, float], dict[str, nn.Parameter]] = {}
        for name, value in module.named_parameters():
            if value.requires_grad:
                kinds.setdefault((optim.weight_decay * (value.ndim > 1), lr_scale(name)), {})[name] = value
        self._module, self._vectors = module, None
        self._micro_batch_count = config.train.micro_batches(dist.get_world_size())
        if flatten:
            self._vectors = Vectors([list(kind.values()) for kind in kinds.values()])
            held = [{v: kind} for v, kind in zip(self._vectors.joined, kinds.values(), strict=True)]
        else:
            held = [{value: {name: value} for name, value in kind.items()} for kind in kinds.values()]
        # For each tensor that DeepSpeed holds, the shapes of the network's parameters in it.
        self._contents = {
            tensor: {name: value.shape for name, value in parts.items()}
            for kind in held
            for tensor, parts in kind.items()
        }
        self._adam: Any = torch.optim.Adam(
            [
                {"params": list(kind), "weight_decay": decay, "scale": scale}
                for (decay, scale), kind in zip(kinds, held, strict=True)
            ],
            lr=optim.lr,
            betas=optim.betas,
            eps=optim.eps,
            decoupled_weight_decay=optim.name == "adamw",
            fused=True,
        )
        bf16 = precision == "bf16" and not self._vectors
        accumulation = 1 if flatten else self._micro_batch_count  # the vectors accumulate by themselves
        settings = _deepspeed_settings(config, bf16, accumulation, clips=not self._clips_itself)
        self._engine = deepspeed.initialize(None, self._vectors or module, self._adam, config=settings)[0]
        if self._vectors:
            self._vectors.share_memory_with_network()

    def backward(self, inputs: tuple[Any, ...], last: bool) -> dict[str, Tensor]:
        """One micro-batch; `last` marks the final one of a step. With `flatten`, it can be captured."""
        if self._vectors:
            outputs = backpropagate(self._module, inputs)
            self._vectors.accumulate_gradients()
            return outputs
        self._engine.set_gradient_accumulation_boundary(last)
        outputs = self._engine(*inputs)
        with torch.autocast(self._engine.device.type, enabled=False):
            self._engine.backward(outputs["loss"])
        return {name: value.detach() for name, value in outputs.items()}

    def take_gradients(self) -> list[Tensor]:
        """With `flatten`: remove and return this rank's accumulated gradient of each parameter."""
        assert self._vectors is not None
        gradients = self._vectors.copy_gradients()
        self._vectors.clear_gradients()
        return gradients

    def reduce_gradients(self) -> None:
        """Average them over the micro-batches and ranks. Without `flatten`, `backward` has done so."""
        if self._vectors:
            self._engine.backward(self._engine() / self._micro_batch_count)
            self._vectors.clear_gradients()

    def check_gradients(self) -> Tensor:
        """Whether they are finite, the same on every rank. Must come before each `step`."""
        if not self._clips_itself:
            return torch.tensor(not self._engine.optimizer.has_overflow(), device=self._engine.device)
        norm = self._gradient_norm()
        if self._clip:
            # Fused Adam divides the gradients by this as it reads them.
            self._adam.grad_scale = ((norm + 1e-6) / self._clip).clamp(min=1)
        return norm.isfinite()

    def step(self, rate: float, applied: Tensor) -> None:
        """Update the weights if `applied`, which the host need not know. Either way, drop the gradients."""
        self._adam.found_inf = applied.logical_not().float().to(self._partitions()[0].device)
        for kind in self._adam.param_groups:
            kind["lr"] = rate * kind["scale"]
        self._engine.step()

    def moments(self) -> Iterator[tuple[str, Tensor]]:
        """Adam's whole state by parameter name. Every rank must take part."""
        if not any(self._adam.state.values()):
            return
        self._relink()
        for (tensor, shapes), moment in product(self._contents.items(), MOMENTS):
            parts = self._moment(tensor, moment).flatten().split([shape.numel() for shape in shapes.values()])
            for (name, shape), part in zip(shapes.items(), parts, strict=True):
                yield f"{moment}/{name}", part.view(shape)

    def restore(self, moments: dict[str, Tensor], updates: int) -> None:
        """Take this rank's part of what `moments` gave, on any stage and number of ranks."""
        if not updates:
            return
        for partition in self._partitions():
            step = torch.tensor(float(updates), device=partition.device)
            self._adam.state[partition] = {"step": step} | {
                name: torch.zeros_like(partition) for name in MOMENTS
            }
        self._relink()
        for (tensor, shapes), moment in product(self._contents.items(), MOMENTS):
            parts = [moments.get(f"{moment}/{name}", torch.zeros(shape)) for name, shape in shapes.items()]
            self._set_moment(tensor, moment, join(parts).to(self._engine.device))

    def _gradient_norm(self) -> Tensor:
        if not self._stage:
            return _norm([vector.grad for vector in self._contents])
        square = _norm(list(chain(*self._engine.optimizer.averaged_gradients.values()))).square()
        dist.all_reduce(square)
        return square.sqrt()

    def _partitions(self) -> list[Tensor]:
        if self._stage == 3:
            return self._engine.optimizer.fp32_partitioned_groups_flat
        return [parameter for kind in self._adam.param_groups for parameter in kind["params"]]

    def _relink(self) -> None:
        # Otherwise only the first parameter group's state can be reached, and the job hangs.
        if self._stage in (1, 2):
            self._engine.optimizer._relink_hp_params_optimizer_state()

    def _moment(self, parameter: Any, moment: str) -> Tensor:
        if self._stage == 0:
            return self._adam.state[parameter][moment]
        return zero_state.safe_get_full_optimizer_state(parameter, moment)

    def _set_moment(self, parameter: Any, moment: str, value: Tensor) -> None:
        if self._stage == 0:
            self._adam.state[parameter][moment].copy_(value)
        elif self._stage == 3:
            size = parameter.ds_tensor.numel()
            padded = F.pad(value, (0, size * dist.get_world_size() - value.numel()))
            zero_state.safe_set_local_optimizer_state(parameter, padded.split(size)[dist.get_rank()], moment)
        else:
            zero_state.safe_set_full_optimizer_state(parameter, value, moment)


def _norm(tensors: list[Tensor]) -> Tensor:
    # Not `get_total_norm`, which takes them one by one on a CPU.
    return torch.stack(torch._foreach_norm(tensors)).norm()


def _deepspeed_settings(config: Config, bf16: bool, accumulation: int, clips: bool) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": config.zero.stage, "reduce_bucket_size": BUCKET}
    zero["compute_grad_norm"] = clips or not config.zero.stage
    if config.zero.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    return {
        "gradient_accumulation_steps": accumulation,
        "train_micro_batch_size_per_gpu": config.train.micro_batch,
        "gradient_clipping": config.optim.clip * clips,
        "timers": {"throughput": {"enabled": False}},  # it would wait for the device at each micro-batch
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # With no module called safe, gradients travel in fp32.
        "torch_autocast": {
            "enabled": bf16,
            "dtype": "bfloat16",
            "lower_precision_safe_modules": [],
        },
    }
