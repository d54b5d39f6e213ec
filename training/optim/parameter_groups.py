"""Construction of the optimizer from a config and from the parameter groups that a model's modules declare."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from ...util import hardware
from ...util.errors import UserError, require
from ..config import TrainConfig
from ..distributed.launch import apply_launcher_settings
from .muon import Muon

ADAM_EPS = 1e-7
NON_MATRIX_ADAM_EPS = 1e-5
"""The gradients of biases before a softmax, and of attention pooling's keys, cancel to little but rounding noise. With
`ADAM_EPS`, AdamW would amplify it to full steps, and the weights would depend on the split into micro-batches."""
GROUP_NAMES = ("muon", "layers", "head", "no_weight_decay", "large_eps")


def build_optimizer(model: nn.Module, config: TrainConfig) -> Muon:
    """Build the optimizer that `config.optim` describes, for the parameters of `model` that require gradients.

    A matrix is a 2-D parameter that follows torch's convention of a name ending in `weight`. Only matrices have weight
    decay. Any module, at any depth, may define `declare_parameter_groups()`, which returns a dict from these keys to
    lists of its submodules or parameters:

        muon             their matrices use Muon unless `optim.kind` is adamw; all other parameters use AdamW
        layers           from input to output; each learns at `optim.layer_decay` times the learning rate of the next
        head             they learn at `config.head_lr`, if the config sets one
        no_weight_decay  their matrices have no weight decay
        large_eps        their matrices use the larger AdamW epsilon of biases, for gradients that are mostly noise

    A module without that method follows timm's naming: its attribute `blocks` is in `muon`, and the attribute `head` of
    `model` itself is in `head`.

    Args:
        model: Any module, such as a `MaskedAutoencoder`, a `Model` or an `Encoder`.
        config: A config from `inkmae.pretrain_config`, or its fine-tuning counterpart.

    Returns:
        A `Muon` with one group for each distinct combination of settings, in the order of `model.parameters()`.
    """
    optim = config.optim
    if optim.lr is None:
        raise UserError("the config has no optim.lr. Create it with inkmae.pretrain_config, which fills in defaults.")
    declared = _collect_declared_groups(model)
    require(
        optim.layer_decay == 1 or declared["layers"],
        f"optim.layer_decay is {optim.layer_decay}, but {type(model).__name__} has no Encoder and declares no layers. "
        'Pass --optim.layer_decay 1, or return {"layers": [...]} from its method declare_parameter_groups.',
    )
    head_lr = getattr(config, "head_lr", None)
    parameters_by_settings = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        is_matrix = parameter.ndim == 2 and name.endswith("weight")
        muon = is_matrix and optim.kind != "adamw" and parameter in declared["muon"]
        weight_decay = optim.weight_decay * (is_matrix and parameter not in declared["no_weight_decay"])
        eps = ADAM_EPS if is_matrix and parameter not in declared["large_eps"] else NON_MATRIX_ADAM_EPS
        lr = optim.lr * optim.layer_decay ** declared["layers"].get(parameter, 0)
        if head_lr and parameter in declared["head"]:
            lr = head_lr
        parameters_by_settings[muon, weight_decay, eps, lr].append(parameter)
    groups = [
        {"muon": muon, "weight_decay": weight_decay, "eps": eps, "lr": lr, "params": parameters}
        for (muon, weight_decay, eps, lr), parameters in parameters_by_settings.items()
    ]
    config = apply_launcher_settings(config)
    dtype = hardware.resolve_dtype(config.precision, hardware.resolve_device(config.device))
    betas = optim.betas[0], optim.betas[1]
    return Muon(groups, optim.lr, betas, dtype=torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)


def _collect_declared_groups(model: nn.Module) -> dict[str, dict[nn.Parameter, int]]:
    """Return the parameters of each declared group, each with its entry's 1-based position from the end of the list."""
    groups: dict[str, dict[nn.Parameter, int]] = {name: {} for name in GROUP_NAMES}
    for module, declaration in _iterate_declarations(model):
        for name, entries in declaration.items():
            require(
                name in groups,
                f"{type(module).__name__} declares the parameter group {name!r}. Choose one of {', '.join(groups)}.",
            )
            for index, entry in enumerate(entries):
                parameters = entry.parameters() if isinstance(entry, nn.Module) else [entry]
                groups[name] |= dict.fromkeys(parameters, len(entries) - index)
    return groups


def _iterate_declarations(
    model: nn.Module,
) -> Iterator[tuple[nn.Module, Mapping[str, Sequence[nn.Module | nn.Parameter]]]]:
    """Yield each module of `model` with the groups that it declares, or with the defaults for its attribute names."""
    for module in model.modules():
        if declare := getattr(module, "declare_parameter_groups", None):
            yield module, declare()
            continue
        children = dict(module.named_children())
        if "blocks" in children:
            yield module, {"muon": [children["blocks"]]}
        if "head" in children and module is model:
            yield module, {"head": [children["head"]]}
