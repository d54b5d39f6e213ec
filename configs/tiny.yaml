# For a CPU: 0.8M encoder parameters, and about 2 minutes on 2 cores with bf16, or 10 on a CPU of 2017. On 15 MB of English
# books, expect a held-out loss of 0.31, and the scores in docs/results.md.
steps: 2500
batch_patches: 2048
encoder: {dim: 128, depth: 4, heads: 4, rope_temperature: 100, mean: [0.88], std: [0.27]}
decoder: {dim: 128, depth: 1, heads: 4, rope_temperature: 100}
mask: {span_weights: [2, 1]}
render: {layout: monospace}
corpus: {max_patches: 64}
optim: {lr: 0.003}
