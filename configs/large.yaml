# For 64 GPUs: 303M encoder parameters.
# A starting point with the layout and masks of `tiny`. It has not been trained, so no loss or score is known.
steps: 100000
batch_patches: 2097152
encoder: {dim: 1024, depth: 24, heads: 16, mean: [0.88], std: [0.27]}
decoder: {dim: 512, depth: 4, heads: 8}
mask: {span_weights: [2, 1]}
render: {layout: monospace}
corpus: {unit: fill, max_patches: 512}
optim: {lr: 0.0007, warmup: 1000}
