import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import inkmae
from inkmae.training.config import TrainConfig
from inkmae.training.optim.config import OptimConfig
from inkmae.training.optim.muon import Muon, orthogonalize_matrices
from inkmae.training.optim.parameter_groups import build_optimizer
from inkmae.training.optim.step import OptimizerStepper

from helpers import assert_same, build_autoencoder


def create_stepper(model, kind, lr=0.01, clip=1.0, **settings):
    config = TrainConfig(precision="fp32", optim=OptimConfig(kind, lr, **settings))
    return OptimizerStepper(build_optimizer(model, config), model, clip)


def set_random_gradients(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.grad = torch.randn(weight.shape, generator=generator)


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_steps_match_torch_optimizers(kind):
    model = build_autoencoder()
    reference, optimizer = copy.deepcopy(model), create_stepper(model, kind)
    before = copy.deepcopy(model.state_dict())
    named = dict(reference.named_parameters())
    matrices = [name for name in named if name.endswith("weight") and named[name].ndim == 2]
    muon = [name for name in matrices if ".blocks." in name and kind == "muon"]
    vector = {"weight_decay": 0, "eps": 1e-5}
    groups = [{"params": [named[n]], **({} if n in matrices else vector)} for n in named if n not in muon]
    oracles = [torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), weight_decay=0.05, eps=1e-7)]
    if muon:
        settings = {"lr": 0.01, "weight_decay": 0.05, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
        oracles.append(torch.optim.Muon([named[name] for name in muon], **settings))
    for step in range(3):
        set_random_gradients(model, step)
        set_random_gradients(reference, step)
        assert_same(optimizer.step(1.0), torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0))
        for oracle in oracles:
            oracle.step()
    for name, weight in model.named_parameters():
        tolerance = 0.05 if name in muon else 1e-4  # torch's Muon computes in bfloat16
        assert (weight - named[name]).norm() < tolerance * (weight - before[name]).norm(), name


@pytest.mark.parametrize("shape", [(3, 16, 64), (3, 48, 16)])
def test_orthogonalized_matrices_have_singular_values_near_one(shape):
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalize_matrices(torch.randn(shape)))
    assert values.min() > 0.6 and values.max() < 1.25


@pytest.mark.parametrize("kind", ["adamw", "muon"])
@pytest.mark.parametrize("non_finite", [torch.nan, torch.inf])
def test_non_finite_gradient_changes_neither_weights_nor_state(kind, non_finite):
    model = build_autoencoder()
    optimizer = create_stepper(model, kind)
    set_random_gradients(model, 0)
    optimizer.step(1.0)
    before = copy.deepcopy([model.state_dict(), optimizer.export_state()[0]])
    set_random_gradients(model, 1)
    model.encoder.blocks[0].mlp.fc1.weight.grad[0, 0] = non_finite
    assert not optimizer.step(1.0).isfinite()
    assert_same([model.state_dict(), optimizer.export_state()[0]], before, 0)


def test_layer_decay_scales_learning_rates():
    model = build_autoencoder()
    before = copy.deepcopy(model.state_dict())
    set_random_gradients(model, 0)
    create_stepper(model, "adamw", lr=1.0, clip=1e9, layer_decay=0.5).step(1.0)
    names = ["encoder.norm", "encoder.blocks.1.norm1", "encoder.blocks.0.norm1", "encoder.embeds.proj"]
    moved = [(model.state_dict()[f"{name}.bias"] - before[f"{name}.bias"]).abs().mean().item() for name in names]
    assert moved == pytest.approx([1, 0.5, 0.25, 0.125], rel=1e-3)


def test_schedule_has_warmup_plateau_and_decay():
    def factors(**settings):
        return [OptimConfig(**settings).get_lr_multiplier(n, (n - 1) / 100, n / 100) for n in (5, 10, 40, 76, 100)]

    assert factors(warmup=10) == factors(warmup=0.1) == pytest.approx([0.5, 1, 1, 0.5, 0.02])
    assert factors(warmup=0, decay=1, decay_shape="cosine")[3] == pytest.approx(0.1464, abs=1e-4)


def test_muon_trains_in_a_plain_torch_loop_with_a_scheduler():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(8, 8), torch.randn(64, 8)
    optimizer = Muon(layer.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 60)
    for _ in range(60):
        optimizer.zero_grad()
        loss = (layer(inputs) - inputs).square().mean()
        loss.backward()
        optimizer.step()
        schedule.step()
    assert loss < 1e-2
    assert optimizer.state[layer.weight].keys() == {"momentum"} and "variance" in optimizer.state[layer.bias]


@pytest.mark.parametrize(
    "create_scheduler",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2),
        lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2),
    ],
)
def test_muon_follows_a_scheduler_as_adamw_does(create_scheduler):
    layer = nn.Linear(4, 4)
    layers = layer, copy.deepcopy(layer)
    settings = {"lr": 0.1, "betas": (0.9, 0.95), "eps": 1e-7, "weight_decay": 0.0}
    optimizers = Muon(layers[0].parameters(), **settings), torch.optim.AdamW(layers[1].parameters(), **settings)
    for layer, optimizer in zip(layers, optimizers, strict=True):
        scheduler = create_scheduler(optimizer)
        for step in range(4):
            set_random_gradients(layer, step)
            optimizer.step()
            scheduler.step()
    assert_same(layers[0].bias, layers[1].bias)


def test_muon_accepts_named_parameters_and_its_deep_copy_takes_the_same_step():
    layer = nn.Linear(4, 4)
    optimizer = inkmae.Muon(layer.named_parameters(), dtype=torch.bfloat16)
    assert optimizer.param_groups[0]["param_names"] == ["weight", "bias"]
    set_random_gradients(layer, 0)
    optimizer.step()
    pairs = (layer, optimizer), copy.deepcopy((layer, optimizer))
    for module, module_optimizer in pairs:
        set_random_gradients(module, 1)
        module_optimizer.step()
    assert_same(pairs[0][0].state_dict(), pairs[1][0].state_dict(), 0)


def get_group_settings(model, layer_decay=0.5):
    """Return (muon, weight_decay, eps, lr) for each parameter name."""
    config = TrainConfig(precision="fp32", optim=OptimConfig("muon", 1.0, layer_decay=layer_decay))
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        names[parameter]: (group["muon"], group["weight_decay"], group["eps"], group["lr"])
        for group in build_optimizer(model, config).param_groups
        for parameter in group["params"]
    }


@pytest.mark.parametrize("prefix", ["", "encoder.", "backbone."])
def test_encoder_groups_do_not_depend_on_its_attribute_name(prefix):
    encoder = build_autoencoder(pool="map").encoder
    settings = get_group_settings(nn.ModuleDict({prefix[:-1]: encoder}) if prefix else encoder)
    assert settings[f"{prefix}embeds.proj.weight"] == (False, 0.05, 1e-7, 0.125)
    assert settings[f"{prefix}blocks.0.mlp.fc1.weight"] == (True, 0.05, 1e-7, 0.25)
    assert settings[f"{prefix}blocks.1.mlp.fc1.bias"] == (False, 0, 1e-5, 0.5)
    assert settings[f"{prefix}attn_pool.kv.weight"] == (False, 0.05, 1e-5, 1)


def test_custom_module_has_default_groups_until_it_declares_its_own():
    model = nn.ModuleDict({"stem": nn.Linear(2, 2), "blocks": nn.Sequential(nn.Linear(2, 2))})
    settings = get_group_settings(model, layer_decay=1)
    assert (settings["stem.weight"], settings["blocks.0.weight"]) == ((False, 0.05, 1e-7, 1), (True, 0.05, 1e-7, 1))
    with pytest.raises(inkmae.UserError, match="declares no layers"):
        get_group_settings(model)

    groups = {"muon": [model.stem], "layers": [model.stem, model.blocks], "no_weight_decay": [model.stem.weight]}
    model.declare_parameter_groups = lambda: groups
    settings = get_group_settings(model)
    assert (settings["stem.weight"], settings["blocks.0.weight"]) == ((True, 0, 1e-7, 0.25), (False, 0.05, 1e-7, 0.5))
    groups["moun"] = []
    with pytest.raises(inkmae.UserError, match="'moun'"):
        get_group_settings(model)
