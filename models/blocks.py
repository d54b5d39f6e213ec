"""The transformer block, on packed tokens [tokens, dim] and with timm's parameter names."""

from collections.abc import Callable
from typing import NamedTuple

from einops import rearrange
from torch import Tensor, nn

from .attention import AttentionFunction
from .config import TIMM_EPS, TransformerConfig
from .layers import Linear, Mlp, SwiGlu, create_norm
from .positions import apply_rope


class AttentionContext(NamedTuple):
    """The attention function and the positions of one batch. It is built once per forward pass for all blocks.

    Attributes:
        attend: Maps q [queries, heads, head_dim] and k, v [keys, heads, head_dim] to [queries, heads, head_dim]. Each
            query attends only to the keys of its own segment.
        query_rope: The RoPE table of the queries, or None for a model with learned positions.
        key_rope: The RoPE table of the keys, or None likewise.
        query_index: [queries]: the tokens whose output is needed, or None for all.
        apply_rope: The kernel that `rotate` calls.
    """

    attend: AttentionFunction
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    query_index: Tensor | None = None
    apply_rope: Callable[[Tensor, Tensor], Tensor] = apply_rope

    def queries(self, x: Tensor) -> Tensor:
        """Select from `x` [tokens, ...] the rows [queries, ...] whose output is needed."""
        return x if self.query_index is None else x.index_select(0, self.query_index)

    def rotate(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Apply RoPE to q [queries, heads, head_dim] and k [keys, heads, head_dim], unless positions are learned."""
        if self.query_rope is None or self.key_rope is None:
            return q, k
        return self.apply_rope(q, self.query_rope), self.apply_rope(k, self.key_rope)


class Attention(nn.Module):
    """Multi-head attention within segments, on packed tokens.

    Args:
        config: The transformer's settings.
        memory_dim: The width of the memory for cross-attention, or None for self-attention.
    """

    def __init__(self, config: TransformerConfig, memory_dim: int | None = None) -> None:
        super().__init__()
        dim = config.dim
        self.head_dim = dim // config.heads
        if memory_dim is None:
            self.qkv = Linear(dim, 3 * dim)
            query_and_key_biases = [self.qkv.bias[: 2 * dim]]
        else:
            self.q = Linear(dim, dim)
            self.kv = Linear(memory_dim, 2 * dim)
            query_and_key_biases = [self.q.bias, self.kv.bias[:dim]]
        self.q_norm = create_norm(config, self.head_dim, TIMM_EPS) if config.qk_norm else nn.Identity()
        self.k_norm = create_norm(config, self.head_dim, TIMM_EPS) if config.qk_norm else nn.Identity()
        self.proj = Linear(dim, dim)
        if config.position_grid is None:
            # Under RoPE, a bias that queries and keys share scores highest at distance 0, so attention starts local.
            # Otherwise it starts uniform, and pretraining predicts the mean patch for hundreds of steps.
            for bias in query_and_key_biases:
                nn.init.constant_(bias, 3.5 * self.head_dim**-0.25)  # the same peak at any head size

    def forward(self, x: Tensor, context: AttentionContext, memory: Tensor | None = None) -> Tensor:
        """Attend from `x` [tokens, dim] to itself or to `memory` [keys, memory_dim], and return [queries, dim]."""
        q, k, v = self.project(x, memory)
        q = self.q_norm(context.queries(q))
        k = self.k_norm(k)
        q, k = context.rotate(q, k)
        attended = context.attend(q, k, v)
        return self.proj(rearrange(attended, "t h d -> t (h d)"))

    def project(self, x: Tensor, memory: Tensor | None) -> tuple[Tensor, ...]:
        """Return q [tokens, heads, head_dim] from `x`, and k and v [keys, heads, head_dim] from `memory` or `x`."""
        if memory is None:
            return rearrange(self.qkv(x), "t (three h d) -> t three h d", three=3, d=self.head_dim).unbind(1)
        q = rearrange(self.q(x), "t (h d) -> t h d", d=self.head_dim)
        k, v = rearrange(self.kv(memory), "t (two h d) -> t two h d", two=2, d=self.head_dim).unbind(1)
        return q, k, v


class Block(nn.Module):
    """A pre-norm transformer block: attention, then an MLP, each as a residual branch.

    The settings `encoder.block` and `decoder.block` select a subclass by its `name` attribute. All samples share one
    tensor, which on a CPU may end in padding rows, so a subclass must mix tokens only through `context.attend`.

    Args:
        config: The transformer's settings.
        memory_dim: The width of the memory for cross-attention, or None for self-attention.
    """

    name = "standard"

    def __init__(self, config: TransformerConfig, memory_dim: int | None = None) -> None:
        super().__init__()
        self.norm1 = create_norm(config)
        self.norm2 = create_norm(config)
        self.attn: nn.Module = Attention(config, memory_dim)
        self.mlp: nn.Module = SwiGlu(config) if config.activation == "swiglu" else Mlp(config)

    def forward(
        self, x: Tensor, context: AttentionContext, memory: Tensor | None = None, drop_path_scale: Tensor | None = None
    ) -> Tensor:
        """Apply the block.

        Args:
            x: [tokens, dim].
            context: The attention context of this batch.
            memory: [keys, memory_dim], for cross-attention.
            drop_path_scale: [tokens, 2]: the multiplier of each residual branch, or None without drop path.

        Returns:
            [queries, dim], where the queries are all tokens unless the context has a `query_index`.
        """
        x = context.queries(x) + _scale_branch(self.attn(self.norm1(x), context, memory), drop_path_scale, 0)
        return x + _scale_branch(self.mlp(self.norm2(x)), drop_path_scale, 1)


def _scale_branch(branch: Tensor, scale: Tensor | None, branch_index: int) -> Tensor:
    """Multiply `branch` [tokens, dim] by column `branch_index` of the drop path `scale` [tokens, 2], if any."""
    return branch if scale is None else branch * scale[:, branch_index, None]
