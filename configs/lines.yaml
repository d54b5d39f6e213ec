# For images of text lines, such as scans: 0.8M encoder parameters on one row of tall, narrow patches.
steps: 10000
batch_patches: 1344 # about 16 printed lines
encoder: {dim: 128, depth: 4, heads: 4, patch_size: [32, 8], rope_temperature: 100, mean: [0.79], std: [0.36]}
decoder: {dim: 128, depth: 1, heads: 4, rope_temperature: 100, target: plain}
mask: {kind: random, ratio: 0.5}
render: {height: 32, patch_width: 8}
sizing: {strategy: line}
optim: {lr: 0.002}
