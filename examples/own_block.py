"""Pretrain with a block of your own: here each attention head has a learned gate on its output.

python examples/own_block.py --config tiny --data books/ --output runs/gated

To load or fine-tune the model later, import this module first.
"""

from einops import rearrange
from torch import Tensor, nn

import inkmae


class GatedAttention(inkmae.Attention):
    def __init__(self, config: inkmae.TransformerConfig, memory_dim: int | None) -> None:
        super().__init__(config, memory_dim)
        self.gate = nn.Linear(config.dim, config.heads)

    def forward(self, x: Tensor, context: inkmae.AttentionContext, memory: Tensor | None = None) -> Tensor:
        q, k, v = self.project(x, memory)  # [tokens, heads, head_dim], of all samples concatenated
        q, k = context.rotate(self.q_norm(context.queries(q)), self.k_norm(k))
        attended = context.attend(q, k, v)  # only here do tokens interact, and only within their segment
        gate = self.gate(context.queries(x)).sigmoid()
        return self.proj(rearrange(attended * gate[:, :, None], "t h d -> t (h d)"))


class GatedBlock(inkmae.Block):
    name = "gated"  # its name in configs and model directories

    def __init__(self, config: inkmae.TransformerConfig, memory_dim: int | None = None) -> None:
        super().__init__(config, memory_dim)
        self.attn = GatedAttention(config, memory_dim)


if __name__ == "__main__":
    inkmae.pretrain(**{"encoder.block": "gated", "output": "runs/gated"} | inkmae.flags("pretrain"))
