"""Conventional models to compare against: timm's blocks on batches that are padded to the longest sample."""

from typing import NamedTuple

import torch
from einops import rearrange
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from inkmae.data.batch import MaskedBatch
from inkmae.models.config import DecoderConfig, EncoderConfig


def use_eager_attention(model: nn.Module, eager: bool = True) -> nn.Module:
    """If `eager`, make timm's attention in `model` use matmul and softmax instead of SDPA. Returns `model`."""
    for module in model.modules():
        if eager and hasattr(module, "fused_attn"):
            module.fused_attn = False
    return model


class PaddedBatch(NamedTuple):
    """A masked batch of strips, padded to the longest."""

    patches: Tensor  # [batch_size, max_length, patch_dim], normalized
    valid: Tensor  # [batch_size, max_length]
    masked: Tensor  # [batch_size, max_length]
    visible_columns: Tensor  # [batch_size, max_visible]
    visible_valid: Tensor  # [batch_size, max_visible]

    @classmethod
    def from_masked_batch(cls, batch: MaskedBatch) -> "PaddedBatch":
        """Convert a packed batch, keeping its strips and masks."""
        patches = torch.cat([batch.visible.patches, batch.targets])[batch.restore_index] / 127.5 - 1
        padded, valid = batch.valid_segments.pad(patches)
        masked = batch.valid_segments.pad(batch.restore_index[:, None] >= len(batch.visible_index))[0][..., 0]
        columns, visible_valid = batch.visible.segments.pad(batch.visible.coords[:, 1:])
        return cls(padded, valid, masked, columns[..., 0].masked_fill(~visible_valid, valid.shape[1]), visible_valid)


class PaddedMae(nn.Module):
    """An MAE that excludes padding through key masks. Its position tables are cheaper than RoPE, which favors it."""

    def __init__(self, encoder: EncoderConfig, decoder: DecoderConfig, max_length: int) -> None:
        super().__init__()
        self.embed = nn.Linear(encoder.patch_dim, encoder.dim)
        self.decoder_embed = nn.Linear(encoder.dim, decoder.dim)
        self.pred = nn.Linear(decoder.dim, encoder.patch_dim)
        self.mask_token = nn.Parameter(torch.zeros(decoder.dim))
        configs = encoder, decoder
        self.stacks = nn.ModuleList(
            nn.ModuleList(Block(config.dim, config.heads, qkv_bias=True) for _ in range(config.depth))
            for config in configs
        )
        self.norms = nn.ModuleList(nn.LayerNorm(config.dim) for config in configs)
        self.positions = nn.ParameterList(
            nn.Parameter(torch.randn(max_length, config.dim), False) for config in configs
        )

    def run_stack(self, index: int, x: Tensor, valid: Tensor) -> Tensor:
        """Apply the blocks and the final norm of the encoder (`index` 0) or the decoder (1)."""
        for block in self.stacks[index]:
            x = block(x, attn_mask=valid[:, None, None])
        return self.norms[index](x)

    def forward(self, batch: PaddedBatch) -> Tensor:
        batch_size, max_length = batch.valid.shape
        columns = batch.visible_columns
        rows = torch.arange(batch_size, device=columns.device)[:, None]
        clamped_columns = columns.clamp(max=max_length - 1)
        x = self.embed(batch.patches[rows, clamped_columns]) + self.positions[0][clamped_columns]
        latent = self.decoder_embed(self.run_stack(0, x, batch.visible_valid))
        x = self.mask_token.to(latent.dtype).repeat(batch_size, max_length + 1, 1).index_put((rows, columns), latent)
        predicted = self.pred(self.run_stack(1, x[:, :-1] + self.positions[1][:max_length], batch.valid))
        variance, mean = torch.var_mean(batch.patches, -1, keepdim=True)
        errors = (predicted - (batch.patches - mean) / (variance + 1e-6).sqrt()).square().mean(-1)
        return (errors * batch.masked).sum() / batch.masked.sum()


def build_vit_mae(encoder: EncoderConfig, decoder: DecoderConfig, token_count: int, eager_attention: bool) -> nn.Module:
    """Build Hugging Face's ViTMAE for a strip of `token_count` tokens, including the class token.

    Its position tables assume a square image, so they are left uninitialized.
    """
    from transformers.models.vit_mae import modeling_vit_mae as stock

    sizes = {"hidden_size": "dim", "num_hidden_layers": "depth", "num_attention_heads": "heads"}
    settings = {
        "image_size": (16, 16 * (token_count - 1)),
        "num_channels": 1,
        "mask_ratio": 0.25,
        "norm_pix_loss": True,
    }
    for prefix, config in (("", encoder), ("decoder_", decoder)):
        settings |= {prefix + hf_name: getattr(config, name) for hf_name, name in sizes.items()}
        settings[f"{prefix}intermediate_size"] = 4 * config.dim
    stock.ViTMAEEmbeddings.initialize_weights = stock.ViTMAEDecoder.initialize_weights = lambda *_: None
    model = stock.ViTMAEForPreTraining(
        stock.ViTMAEConfig(**settings, attn_implementation="eager" if eager_attention else "sdpa")
    )
    model.patchify = lambda pixels, **_: rearrange(pixels, "n 1 p (w q) -> n w (p q)", q=16)
    return model


class PaddedVit(nn.Module):
    """A padded encoder with a linear head on the mean of the patches if `pools`, and otherwise on each patch."""

    def __init__(self, config: EncoderConfig, class_count: int, pools: bool, max_length: int = 1024) -> None:
        super().__init__()
        self.embed = nn.Linear(config.patch_dim, config.dim)
        self.positions = nn.Buffer(torch.randn(max_length, config.dim))
        self.blocks = nn.ModuleList(Block(config.dim, config.heads, qkv_bias=True) for _ in range(config.depth))
        self.norm = nn.LayerNorm(config.dim)
        self.head = nn.Linear(config.dim, class_count)
        self.pools = pools

    def forward(self, patches: Tensor, valid: Tensor) -> Tensor:
        x = self.embed(patches) + self.positions[: valid.shape[1]]
        for block in self.blocks:
            x = block(x, attn_mask=valid[:, None, None])
        x = self.norm(x)
        return self.head((x * valid[..., None]).sum(1) / valid.sum(1, keepdim=True) if self.pools else x.flatten(0, 1))
