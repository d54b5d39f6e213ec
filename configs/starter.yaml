# The included model: 2.7M encoder parameters, with a teacher, in about two hours on 2 cores with bf16.
# benchmarks/starter_corpus.py writes its data. Expect a held-out loss of 0.35, and the scores in docs/results.md.
data: [runs/starter-corpus/english.txt, runs/starter-corpus/books.txt, runs/starter-corpus/other-languages.txt]
steps: 15000
batch_patches: 8192
encoder: {dim: 192, depth: 6, heads: 6, rope_temperature: 100, mean: [0.88], std: [0.27]}
decoder: {dim: 128, depth: 1, heads: 4, rope_temperature: 100}
mask: {ratio: 0.1, span_weights: [2, 1]}
noise: {upper: 0.02, title: 0.02}
corpus: {max_patches: 128, held_out: 0.003}
teacher: {model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2, layer: 6, dims: 192}
words: {model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2, count: 50000, weight: 3}
optim: {lr: 0.003, warmup: 0.024, decay: 0.8}
log_every: 50
