"""Linear layers, norms and MLPs. They have the parameters of timm's, whose import would add seconds to startup."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.batch import resize_rows
from ..util import torch_internals
from .config import TransformerConfig
from .kernels.selection import round_row_count, select_kernels


class Linear(nn.Linear):
    """A linear layer with MAE's initialization, which uses the fastest CPU kernel for inputs [tokens, dim]."""

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, gelu: str | None = None) -> Tensor:
        """Apply the layer, followed by `F.gelu(approximate=gelu)` if `gelu` is "none" or "tanh"."""
        if torch.compiler.is_compiling() or not input.is_cpu or input.ndim != 2 or input.numel() == 0:
            return _apply_linear(input, self.weight, self.bias, gelu)
        weight = self.weight
        row_count = input.shape[0]
        kernels = select_kernels(weight, row_count)
        if not kernels.round_rows:
            return _apply_linear(input, weight, self.bias, gelu)
        x = resize_rows(input, round_row_count(row_count))
        if kernels.onednn_linear and type(weight) is nn.Parameter:  # not a subclass, such as a quantized tensor
            x = torch_internals.apply_onednn_linear(x.to(kernels.dtype), weight.to(kernels.dtype), self.bias, gelu)
        else:
            x = _apply_linear(x, weight, self.bias, gelu)
        return resize_rows(x, row_count)


def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: str | None) -> Tensor:
    """Return `F.linear`, followed by GELU with the approximation `gelu` unless that is None."""
    x = F.linear(x, weight, bias)
    return F.gelu(x, approximate=gelu) if gelu else x


class RmsNorm(nn.RMSNorm):
    """RMSNorm in the precision of its weight, since autocast has no rule for it."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


def create_norm(config: TransformerConfig, dim: int | None = None, eps: float | None = None) -> nn.LayerNorm | RmsNorm:
    """Create the norm that `config` selects. `dim` and `eps` default to the config's."""
    return (RmsNorm if config.norm == "rms" else nn.LayerNorm)(dim or config.dim, eps=eps or config.norm_eps)


class Mlp(nn.Module):
    """Two linear layers with a GELU between them."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        hidden_dim = int(config.dim * config.mlp_ratio)
        self.fc1 = Linear(config.dim, hidden_dim)
        self.act = nn.GELU("tanh" if config.activation == "gelu_tanh" else "none")
        self.fc2 = Linear(hidden_dim, config.dim)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` [tokens, dim] to [tokens, dim]."""
        fc1, act = self.fc1, self.act
        if type(fc1) is Linear and type(act) is nn.GELU and not torch_internals.has_hooks(fc1, act):
            return self.fc2(fc1(x, act.approximate))  # oneDNN then applies GELU to each tile while it is in the cache
        return self.fc2(act(fc1(x)))


class SwiGlu(nn.Module):
    """A SiLU-gated MLP. `fc1` computes the gate and the value together."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        hidden_dim = int(config.dim * config.mlp_ratio)
        self.fc1 = Linear(config.dim, 2 * hidden_dim)
        self.fc2 = Linear(hidden_dim, config.dim)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` [tokens, dim] to [tokens, dim]."""
        gate, value = self.fc1(x).chunk(2, dim=-1)
        return self.fc2(F.silu(gate) * value)


def create_embedding(*shape: int) -> nn.Parameter:
    """Create a learned token or position table, drawn from a normal distribution with standard deviation 0.02."""
    return nn.Parameter(torch.randn(shape) * 0.02)
