# No download, and under 3 minutes on 2 cores. Expect a held-out loss of 0.30, against 0.61 for the mean patch.
data: ["demo:"]
steps: 1000
batch_patches: 1280
encoder: {dim: 96, depth: 3, heads: 3, rope_temperature: 100, mean: [0.88], std: [0.27]}
decoder: {dim: 96, depth: 1, heads: 3, rope_temperature: 100}
mask: {span_weights: [2, 1]}
render: {layout: monospace}
corpus: {max_patches: 48, held_out: 0.05}
optim: {lr: 0.005}
