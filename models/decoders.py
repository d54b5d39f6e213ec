"""The two pretraining decoders, which predict the masked patches from the encoded visible ones."""

import torch
from torch import Tensor, nn

from ..data.batch import MaskedBatch
from .config import DecoderConfig, EncoderConfig
from .layers import Linear, create_embedding
from .positions import gather_position_embeddings
from .transformer import PrefixLayout, Tokens, Transformer


class SelfDecoder(Transformer):
    """MAE's decoder: self-attention over all positions. The last block computes only the masked positions."""

    def __init__(self, config: DecoderConfig, encoder: EncoderConfig) -> None:
        super().__init__(config)
        self.antialias = config.antialias
        self.embed = Linear(encoder.dim, config.dim)
        self.pred = Linear(config.dim, encoder.patch_dim)
        self.mask_token = create_embedding(1, config.dim)
        self.pos_embed = create_embedding(1, *config.position_grid, config.dim) if config.position_grid else None

    def forward(self, latent: Tokens, batch: MaskedBatch) -> Tensor:
        """Predict the masked patches [masked, patch_dim] from `latent`, the encoder's output for `batch.visible`."""
        mask_tokens = self.mask_token.expand(len(batch.targets), -1)
        visible_tokens = self.to_residual_dtype(self.embed(latent.patches))
        x = torch.cat([visible_tokens, mask_tokens]).index_select(0, batch.restore_index)
        if self.pos_embed is not None:
            segments, grids = batch.valid_segments, batch.visible.grids
            x = x + gather_position_embeddings(self.pos_embed, batch.coords, segments, grids, self.antialias)
        layout = PrefixLayout(batch.valid_segments, batch.coords, latent.prefix is not None)
        x = layout.join_tokens(Tokens(x, None if latent.prefix is None else self.embed(latent.prefix)))
        context = self.build_self_context(layout.segments, layout.coords)
        last_index = len(self.blocks) - 1
        x = self.forward_blocks(range(last_index), x, context)
        query_index = batch.masked_index if layout.rows is None else layout.rows[batch.masked_index]
        context = context._replace(
            attend=self.plan_attention(batch.masked_segments, layout.segments),
            query_rope=self.compute_rope(layout.coords[query_index]),
            query_index=query_index,
        )
        return self.pred(self.norm(self.forward_blocks(range(last_index, last_index + 1), x, context)))


class CrossDecoder(Transformer):
    """A cheaper decoder: only the masked positions run through the blocks, and cross-attend to the visible ones."""

    def __init__(self, config: DecoderConfig, encoder: EncoderConfig) -> None:
        super().__init__(config, memory_dim=encoder.dim)
        self.pred = Linear(config.dim, encoder.patch_dim)
        # All queries start equal and only RoPE distinguishes them, so the token needs entries of unit variance.
        self.mask_token = nn.Parameter(torch.randn(1, config.dim))

    def forward(self, latent: Tokens, batch: MaskedBatch) -> Tensor:
        """Predict the masked patches [masked, patch_dim] from `latent`, the encoder's output for `batch.visible`."""
        layout = PrefixLayout(batch.visible.segments, batch.visible.coords, latent.prefix is not None)
        masked_coords = batch.coords[batch.masked_index]
        context = self.build_cross_context(batch.masked_segments, masked_coords, layout.segments, layout.coords)
        x = self.mask_token.repeat(len(batch.targets), 1)
        x = self.forward_blocks(range(len(self.blocks)), x, context, layout.join_tokens(latent))
        return self.pred(self.norm(x))
