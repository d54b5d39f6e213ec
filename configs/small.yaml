# For one GPU: 21M encoder parameters.
# A starting point with the layout and masks of `tiny`. It has not been trained, so no loss or score is known.
# The RoPE temperature stays at 10,000: `tiny`'s 100 has been compared with it only on strips of up to 64 patches.
steps: 50000
batch_patches: 32768
encoder: {dim: 384, depth: 12, heads: 6, mean: [0.88], std: [0.27]}
decoder: {dim: 256, depth: 2, heads: 4}
mask: {span_weights: [2, 1]}
render: {layout: monospace}
corpus: {unit: fill, max_patches: 256}
optim: {lr: 0.002, warmup: 1000}
