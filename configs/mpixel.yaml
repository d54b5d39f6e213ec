# The baseline: MPIXEL's recipe at the size of `tiny`, for four times as long. On 15 MB of English books, expect a held-out
# loss of 0.46. benchmarks/recipes.py compares the two.
steps: 9400
batch_patches: 2048
encoder: {dim: 128, depth: 4, heads: 4, rope_temperature: 100, mean: [0.88], std: [0.27]}
decoder: {kind: self, dim: 96, depth: 3, heads: 3, rope_temperature: 100}
mask: {kind: span, ratio: 0.25, span_weights: [2, 2, 2, 2, 1, 1]}
corpus: {max_patches: 64}
render: {layout: adaptive}
optim: {kind: adamw, lr: 0.0015, decay: 0.95, decay_shape: cosine}
