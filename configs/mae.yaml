# The original MAE recipe for photographs: ViT-B/16, 800 epochs of ImageNet in batches of 4096 images. Positions are
# RoPE here instead of sin-cos tables. It has not been trained to the end.
steps: 250000
batch_patches: 802816 # 4096 images of 196 patches
encoder:
  {dim: 768, depth: 12, heads: 12, channels: 3, class_token: true, rope_temperature: 100,
   mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
decoder: {kind: self, dim: 512, depth: 8, heads: 16, rope_temperature: 100}
mask: {kind: random, ratio: 0.75}
sizing: {strategy: fixed, height: 224, width: 224}
augment: {crop_scale: 0.2, flip: true}
optim: {kind: adamw, lr: 0.0024, betas: [0.9, 0.95], weight_decay: 0.05, warmup: 0.05, decay: 0.95, decay_shape: cosine}
