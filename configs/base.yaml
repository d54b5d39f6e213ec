# For 8 GPUs: 85M encoder parameters, the size of PIXEL.
# A starting point with the layout and masks of `tiny`. It has not been trained, so no loss or score is known.
steps: 200000
batch_patches: 262144
encoder: {dim: 768, depth: 12, heads: 12, mean: [0.88], std: [0.27]}
decoder: {dim: 512, depth: 2, heads: 8}
mask: {span_weights: [2, 1]}
render: {layout: monospace}
corpus: {unit: fill, max_patches: 512}
optim: {lr: 0.001, warmup: 1000}
