"""What each loss is, where its gradient goes, and what each switch removes."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from small_cardiacnet import SMALL_CARDIACNET
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.plain_cardiacnet import convert_to_stock_layers, in_running_order
from echo_pretrain.data.batch import Batch
from echo_pretrain.engine.config import load_config
from echo_pretrain.kernels.backend import enable_triton
from echo_pretrain.methods.base import prepare_batch
from echo_pretrain.methods.cardiacnet import draw_patch_mask, hide_patches
from echo_pretrain.nets.clip_autoencoder import GREY
from echo_pretrain.nets.codebook import Codebook
from echo_pretrain.nets.memory_banks import embed, sorted_distance
from shards.errors import UserError

TERMS = {"cycle", "identity", "commitment", "transport", "centroid", "adversarial"}
ENCODER_A, ENCODER_B = {"a.encoder", "a.codebook"}, {"b.encoder", "b.codebook"}
GENERATORS = ENCODER_A | ENCODER_B | {"a.decoder", "b.decoder"}
DISCRIMINATORS = {f"{kind}.{part}" for kind in ("normal", "abnormal") for part in ("spatial", "temporal")}
UNMASKED = ("method.mask_min=0", "method.mask_max=0")


def configured(name, *overrides):
    return load_config(name, ["data.path=unused", "data.domain=asd", "run.dir=unused", *overrides])


def build(*overrides):
    """After one step, so that its codebooks and banks are in use."""
    torch.manual_seed(0)
    method = configured(*SMALL_CARDIACNET, *overrides).build_method()
    finish_step(method, run_step(method, batch(1)))
    return method


def batch(seed, count=4):
    random = np.random.default_rng(seed)
    return Batch(torch.from_numpy(random.random((count, 1, 4, 16, 16), np.float32)), np.arange(count), random)


def run_step(method, clips, backward=None):
    """`backward` names the one loss to back-propagate, as (group, output)."""

    def optimise(group, *inputs):
        outputs = method.groups()[group](*inputs)
        if backward and backward[0] == group:
            outputs[backward[1]].backward()
        return {name: value.detach() for name, value in outputs.items()}

    return method.step(prepare_batch(method, clips), optimise)


def step(method, clips, backward=None):
    return {name: value.item() for name, value in run_step(method, clips, backward).metrics.items()}


def finish_step(method, result, applied=True):
    observations = {name: value[None] for name, value in result.observations.items()}
    method.finish_step(torch.tensor(applied), observations, None)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        arguments = [getattr(value, "shape", value) for value in tree_leaves((args, kwargs))]
        self.calls.append((operator.overloadpacket.__name__, arguments))
        return operator(*args, **(kwargs or {}))


def reached(method, group, output):
    step(method, batch(2), (group, output))
    moved = [name for name, value in method.named_parameters() if value.grad is not None and value.grad.any()]
    return {".".join(name.split(".")[1:3]) for name in moved}


@pytest.mark.parametrize("design", ["paper", "fast"])
@pytest.mark.parametrize(
    ("group", "output", "parts"),
    [
        ("generators", "cycle", GENERATORS),
        ("generators", "identity", GENERATORS),
        ("generators", "adversarial", GENERATORS),
        ("generators", "commitment", ENCODER_A | ENCODER_B),
        ("generators", "transport", ENCODER_A),
        ("generators", "centroid", ENCODER_A),
        ("discriminators", "loss", DISCRIMINATORS),
    ],
)
def test_each_loss_trains_its_own_parts_and_no_others(design, group, output, parts):
    assert reached(build(f"method.design={design}"), group, output) == parts


@pytest.mark.parametrize("output", ["transport", "centroid"])
@pytest.mark.parametrize("matching", ["sort", "sinkhorn"])
def test_the_papers_banks_train_both_encoders(output, matching):
    method = build("method.banks_from=both", f"method.matching={matching}", "method.margin=4")
    assert reached(method, "generators", output) == ENCODER_A | ENCODER_B


@pytest.mark.parametrize("output", ["transport", "centroid"])
def test_the_banks_losses_rest_once_the_margin_is_reached(output):
    assert reached(build("method.margin=1e-6"), "generators", output) == set()


def test_pairs_that_are_not_redrawn_reach_only_the_banks():
    method, clips, changed = build("method.redrawn_pairs=1"), batch(2), batch(2)
    changed.pixels[2:] **= 2
    before, after = step(method, clips), step(method, changed)
    assert {name for name in before if before[name] != after[name]} == {"loss", "transport", "centroid"}


def test_a_step_down_the_transport_loss_moves_the_classes_apart():
    method = build()
    before = step(method, batch(2), ("generators", "transport"))["transport"]
    with torch.no_grad():
        weights = list(method.encoder().parameters())
        torch.nn.utils.clip_grad_norm_(weights, 0.02)
        for weight in weights:
            weight -= weight.grad
    assert step(method, batch(2))["transport"] < before < 0


@torch.no_grad()
def test_the_losses_are_the_papers_equations():
    method, pixels = build(*UNMASKED), batch(2).pixels
    a, b, banks = method.generators.a, method.generators.b, method.generators.banks
    x, y = pixels[0::2], pixels[1::2]
    (drawn_y, in_a), (drawn_x, in_b) = a(x), b(y)
    live = embed(torch.stack([a(clips)[1].features.mean((2, 3, 4)) for clips in (x, y)]))
    judges = [(method.discriminators.normal, x, drawn_x), (method.discriminators.abnormal, y, drawn_y)]
    scores = [pair for judge, real, drawn in judges for pair in zip(judge(real), judge(drawn), strict=True)]
    wanted = {
        "cycle": (b(drawn_y)[0] - x).abs().mean() + (a(drawn_x)[0] - y).abs().mean(),
        "identity": (b(x)[0] - x).abs().mean() + (a(y)[0] - y).abs().mean(),
        "commitment": in_a.commitment + in_b.commitment,
        "transport": -sorted_distance(torch.cat([live, banks.slots[:, :2]], 1), torch.full([4], True)),
        "centroid": (live - F.normalize(banks.slots[:, :2].mean(1, keepdim=True), dim=2)).square().sum() / 2,
        "adversarial": -sum(drawn.mean() for _, drawn in scores),
    }
    wanted["loss"] = sum(weight * wanted[name] for name, weight in method.config.weights)
    wanted["discriminator"] = sum(
        (1 - real).relu().mean() + (1 + drawn).relu().mean() for real, drawn in scores
    )
    metrics = step(method, batch(2))
    assert len(scores) == 6
    assert {name: metrics[name] for name in wanted} == pytest.approx(
        {k: v.item() for k, v in wanted.items()}, 1e-4
    )


def test_the_cycle_starts_from_masked_clips_and_is_scored_on_whole_ones():
    method = build("method.weights.identity=0")
    a = method.generators.a
    b = method.generators.b
    clips = batch(2).pixels.unflatten(0, (-1, 2)).transpose(0, 1)
    masked = hide_patches(clips, prepare_batch(method, batch(2)).prepared["patch_mask"])
    assert (masked == GREY).any()
    expected = (b(a(masked[0])[0])[0] - clips[0]).abs().mean() + (
        a(b(masked[1])[0])[0] - clips[1]
    ).abs().mean()
    assert step(method, batch(2))["cycle"] == pytest.approx(expected.item())


def test_masks_hide_35_to_55_percent_in_whole_patches_through_the_clip():
    config = configured("cardiacnet").method
    mask = torch.from_numpy(draw_patch_mask(30, 112, config, np.random.default_rng(0)))
    hidden = hide_patches(torch.ones(2, 30, 1, 2, 112, 112), mask) != 1
    patches = hidden.view(60, 2, 14, 8, 14, 8).float().mean((1, 3, 5))
    shares = patches.mean((1, 2))
    assert set(patches.unique().tolist()) == {0, 1}
    assert 0.345 < shares.min() < 0.38 and 0.52 < shares.max() < 0.555


@pytest.mark.parametrize(
    ("switches", "lost_terms", "lost_parts"),
    [
        (["cdc"], {"transport", "centroid"}, {"a.codebook", "b.codebook"}),
        (["position_code"], set(), {"a.codebook", "b.codebook"}),
        (["transport"], {"transport", "centroid"}, set()),
        (["cdd"], {"adversarial"}, DISCRIMINATORS),
        (["global_cdd", "local_cdd"], {"adversarial"}, DISCRIMINATORS),
        (["global_cdd"], set(), {"normal.spatial", "abnormal.spatial"}),
    ],
)
def test_each_switch_of_tables_4_to_6_removes_its_part(switches, lost_terms, lost_parts):
    method = build(*(f"method.{switch}=false" for switch in switches))
    parts = {".".join(name.split(".")[1:3]) for name, _ in method.named_parameters()}
    assert TERMS - step(method, batch(2)).keys() == lost_terms
    assert (GENERATORS | DISCRIMINATORS) - parts == lost_parts


def test_without_the_local_discriminator_only_clips_and_frames_are_scored():
    assert len(build("method.local_cdd=false").discriminators.normal(batch(2).pixels)) == 2


def compute_gradients(method, clips):
    """The metrics, and every parameter's gradient from its group's loss."""
    metrics = method.step(prepare_batch(method, clips), partial(backpropagate, method)).metrics
    return metrics, [parameter.grad for parameter in in_running_order(method)]


def backpropagate(method, group, *inputs):
    outputs = method.groups()[group](*inputs)
    outputs["loss"].backward()
    return {name: value.detach() for name, value in outputs.items()}


@pytest.mark.parametrize("formulation", ["cpu", "gpu"])
@pytest.mark.parametrize("design", ["paper", "fast"])
@pytest.mark.parametrize(
    "overrides", [("method.redrawn_pairs=1",), ("method.banks_from=both", "method.weights.identity=0")]
)
def test_the_step_matches_stock_layers_in_float64(formulation, design, overrides):
    method = build(f"method.design={design}", "method.discriminator_widths=[8,8]", *overrides).double()
    pixels = batch(2).pixels.double()
    expected = compute_gradients(convert_to_stock_layers(method), replace(batch(2), pixels=pixels))
    with enable_triton(formulation == "gpu"):
        actual = compute_gradients(method, replace(batch(2), pixels=pixels))
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("design", ["paper", "fast"])
def test_the_peer_has_only_stock_layers(design):
    plain = convert_to_stock_layers(build(f"method.design={design}"))
    owners = {type(module) for module in plain.modules() if list(module.parameters(recurse=False))}
    assert owners == {nn.Conv2d, nn.Conv3d, nn.GroupNorm, Codebook}
    assert not [module for module in plain.modules() if ".kernels." in type(module).__module__]


@pytest.mark.parametrize(
    "override", ["design=paper", "design=fast", "matching=sinkhorn", "banks_from=both", "cdc=false"]
)
def test_operators_and_shapes_are_static_while_the_banks_fill(override):
    method = configured(*SMALL_CARDIACNET, "method.bank=4", f"method.{override}").build_method().double()
    applied = torch.tensor(True)
    traces = []
    for seed in range(3):
        prepared = prepare_batch(method, replace(batch(seed), pixels=batch(seed).pixels.double()))
        method.zero_grad()
        with enable_triton(), OperatorRecorder() as recorder:
            observations = method.step(prepared, partial(backpropagate, method)).observations
            method.finish_step(applied, {name: value[None] for name, value in observations.items()}, None)
        traces.append(recorder.calls)
    assert traces[0] == traces[1] == traces[2]
    names = {name for name, _ in traces[0]}
    assert not names & {"_local_scalar_dense", "lift_fresh", "nonzero"}
    sorting_prefixes = (
        "scatter",
        "index_put",
        "_index_put",
        "index_add",
        "upsample",
    )  # in deterministic mode
    assert not [name for name in names if name.startswith(sorting_prefixes)]


def test_a_discarded_step_leaves_no_trace():
    clean = build()
    shaken = deepcopy(clean)
    corrupt = Batch(batch(3).pixels * torch.nan, np.arange(4), np.random.default_rng(0))
    finish_step(shaken, run_step(shaken, corrupt), applied=False)
    for method in (clean, shaken):
        finish_step(method, run_step(method, batch(2)))
    torch.testing.assert_close(shaken.state_dict(), clean.state_dict(), rtol=0, atol=0)


@torch.no_grad()
def test_the_validation_auc_is_high_only_where_the_classes_differ():
    method, alike, unlike = build(), batch(2, 64), batch(2, 64)
    unlike.pixels[1::2, :, :, :8] = 0
    assert method.snapshot(alike)["validation_auc"] < 0.75 < 0.95 < method.snapshot(unlike)["validation_auc"]
    repeated = Batch(alike.pixels[:4].repeat(16, 1, 1, 1, 1), np.tile(np.arange(4), 16), alike.random)
    assert "validation_auc" not in method.snapshot(repeated)


def test_the_papers_config_has_the_released_sizes():
    generator = configured("cardiacnet", "method.cdd=false").build_method().generators.a
    sizes = [sum(weight.numel() for weight in part.parameters()) for part in generator.children()]
    assert sizes == [13_942_528, 16 * 256, 14_386_817]
    assert generator.encoder(torch.rand(1, 1, 16, 16, 32)).shape == (1, 256, 16, 1, 2)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("data.size=100", "stride, 16"),
        ("method.mask_patch=9", "mask_patch=9"),
        ("method.tube=24", "tube=24"),
        ("method.tube=8", "discriminator's stride"),
        ("method.mask_min=0.9", "mask_max"),
        ("train.micro_batch=2", "4 or more"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(override, cause):
    with pytest.raises(UserError, match=cause):
        configured("cardiacnet-fast", override)
