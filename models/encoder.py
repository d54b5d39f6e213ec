"""The packed vision transformer. Its parameters have the names and shapes of those of timm's NaFlexVit."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from ..data.batch import Batch, Segments, to_device
from ..util.seeds import draw_uniform
from .blocks import Attention, AttentionContext
from .config import EncoderConfig
from .layers import Linear, Mlp, create_embedding, create_norm
from .positions import gather_position_embeddings
from .transformer import PrefixLayout, Tokens, Transformer


class Embeddings(nn.Module):
    """The patch projection, with the class token and the learned position table if the config has them."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.antialias = config.antialias
        self.proj = Linear(config.patch_dim, config.dim)
        self.cls_token = create_embedding(1, 1, config.dim) if config.class_token else None
        self.pos_embed = create_embedding(1, *config.position_grid, config.dim) if config.position_grid else None

    def forward(self, pixels: Tensor, batch: Batch) -> Tokens:
        """Embed `pixels` [tokens, patch_dim], the normalized patches of `batch`."""
        x = self.proj(pixels)
        if self.pos_embed is not None:
            x = x + gather_position_embeddings(
                self.pos_embed, batch.coords, batch.segments, batch.grids, self.antialias
            )
        return Tokens(x, None if self.cls_token is None else self.cls_token[0].expand(len(batch.grids), -1))


class AttentionPool(Attention):
    """Attention pooling as in SigLIP: one learned query attends to each segment."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(replace(config, qk_norm=False), config.dim)  # timm's has neither QK-norm nor SwiGLU
        self.latent = create_embedding(1, 1, config.dim)
        self.norm = create_norm(config)
        self.mlp = Mlp(config)

    def forward(self, x: Tensor, context: AttentionContext, segment_count: int) -> Tensor:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Pool `x` [tokens, dim] into [segments, dim]."""
        pooled = super().forward(self.latent[0].expand(segment_count, -1), context, x)
        return pooled + self.mlp(self.norm(pooled))

    def declare_parameter_groups(self) -> dict[str, list[nn.Module]]:
        """Request the larger AdamW epsilon, since the gradients of the keys are mostly rounding noise."""
        return {"large_eps": [self]}


class Encoder(Transformer):
    """A vision transformer on packed patches: all samples of a `Batch` form one [tokens, dim] without padding.

    Tokens attend only within their segment, so a sample's output does not depend on the other samples.

    Args:
        config: The architecture, such as `pretrain_config(...).encoder`.

    Attributes:
        drop_path: The probability, in training, that a sample skips a residual branch of the last block. It rises
            linearly from 0 in the first block.
    """

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.config = config
        self.embeds = Embeddings(config)
        self.attn_pool = AttentionPool(config) if config.pool == "map" else None
        self.drop_path = 0.0

    def forward(self, batch: Batch) -> Tokens:
        """Encode `batch`, whose `patches` are [tokens, patch_dim], into `Tokens` whose `patches` are [tokens, dim]."""
        return self.forward_intermediates(batch, [self.config.depth])[0]

    def forward_intermediates(self, batch: Batch, depths: Sequence[int]) -> list[Tokens]:
        """Encode `batch` and return intermediate outputs. Blocks beyond the largest depth do not run.

        Args:
            batch: The packed patches.
            depths: Numbers of blocks, from 0 (the embeddings) to `config.depth`.

        Returns:
            The `Tokens` after each of `depths`, with the final norm applied unless `config.fc_norm` is set.
        """
        layout = PrefixLayout(batch.segments, batch.coords, self.config.class_token)
        x = self.to_residual_dtype(layout.join_tokens(self.embeds(self.normalize_pixels(batch.patches), batch)))
        context = self.build_self_context(layout.segments, layout.coords)
        scale = self.compute_drop_path_scale(batch, layout.segments)
        outputs = {0: x}
        for start, stop in pairwise(sorted({0, *depths})):
            outputs[stop] = self.forward_blocks(range(start, stop), outputs[start], context, drop_path_scale=scale)
        return [
            layout.split_tokens(outputs[depth] if self.config.fc_norm else self.norm(outputs[depth]))
            for depth in depths
        ]

    def pool(self, tokens: Tokens, batch: Batch) -> Tensor:
        """Pool each segment as `config.pool` says, and average the segments of each sample.

        Args:
            tokens: This encoder's output for `batch`.
            batch: The packed patches.

        Returns:
            [samples, dim], with zeros for a sample that has no segments.
        """
        segment_count = len(batch.grids)
        device = tokens.patches.device
        if self.attn_pool is not None:
            queries = Segments.from_lengths(np.ones(segment_count, np.int64), device)
            context = AttentionContext(self.plan_attention(queries, batch.segments))
            pooled = self.attn_pool(tokens.patches, context, segment_count)
        elif self.config.pool == "token" and tokens.prefix is not None:
            pooled = tokens.prefix
        else:
            pooled = batch.segments.mean(tokens.patches)
        if self.config.fc_norm:
            pooled = self.norm(self.to_residual_dtype(pooled))
        segments_per_sample = np.bincount(batch.sample_indices, minlength=len(batch.keys))
        if (segments_per_sample != 1).any():
            pooled = Segments.from_lengths(segments_per_sample, device).mean(pooled)
        return self.to_residual_dtype(pooled)

    def freeze_pooling(self) -> None:
        """Freeze the parameters that only `pool` uses. DDP fails if a trainable parameter receives no gradient."""
        for module in (self.attn_pool, self.norm if self.config.fc_norm else None):
            if module is not None:
                module.requires_grad_(False)

    def declare_parameter_groups(self) -> dict[str, list[nn.Module]]:
        """Add the order of the layers, for layer-wise learning-rate decay. See `build_optimizer`."""
        return super().declare_parameter_groups() | {"layers": [self.embeds, *self.blocks]}

    def get_pixel_statistics(self, device: torch.device, width: int) -> tuple[Tensor | float, Tensor | float]:
        """Return the pixel mean and standard deviation on the uint8 scale: floats, or [width] for interleaved RGB."""
        values = np.stack(np.broadcast_arrays(self.config.mean, self.config.std)).astype(np.float32) * 255
        mean, std = values[:, 0].tolist() if values.size == 2 else to_device(np.tile(values, width // 3), device)
        return mean, std

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Normalize uint8 `pixels` [..., n * channels] to the weights' dtype. Floats count as normalized already."""
        if not pixels.is_floating_point():
            mean, std = self.get_pixel_statistics(pixels.device, pixels.shape[-1])
            pixels = pixels.float().sub_(mean).div_(std)
        return self.to_residual_dtype(pixels)

    def compute_drop_path_scale(self, batch: Batch, segments: Segments) -> Tensor | None:
        """Return each residual branch's multiplier [tokens, depth, 2], drawn from its sample's seed, or None if off."""
        if not (self.training and self.drop_path):
            return None
        depth = self.config.depth
        probability = np.linspace(0, self.drop_path, depth)[:, None, None]
        branch_salts = -1 - np.arange(2 * depth).reshape(depth, 2, 1)
        is_kept = draw_uniform(batch.keys[batch.sample_indices], branch_salts) >= probability
        scale = (is_kept / (1 - probability)).transpose(2, 0, 1).astype(np.float32, order="C")  # [segments, depth, 2]
        indices = segments.segment_indices
        return self.to_residual_dtype(to_device(scale, indices.device).index_select(0, indices))
