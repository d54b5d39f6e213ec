"""Run a model directory in stock timm, on a text or an image file. Of inkmae, only text needs the renderer.

python examples/timm_only.py runs/demo/model "Some text"

timm needs a path. That of the included model is `inkmae.STARTER`.
"""

import sys

import timm
import torch
from PIL import Image
from torchvision.transforms.functional import normalize, pad, to_tensor

directory, sample = sys.argv[1:]
model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
settings = model.pretrained_cfg
patch_height, patch_width = model.get_patch_size()

if sample.lower().endswith((".png", ".jpg", ".jpeg", ".webp")):
    image = Image.open(sample)
else:
    import inkmae

    image = Image.fromarray(inkmae.render(sample, model=directory).pixels)

# Normalize only. timm's usual transform resizes and crops, which ruins a strip of text.
pixels = to_tensor(image.convert("L" if settings["input_size"][0] == 1 else "RGB"))
pixels = pad(
    pixels, [0, 0, -image.width % patch_width, -image.height % patch_height], fill=1
)  # white, to whole patches
with torch.no_grad():
    print(model(normalize(pixels, settings["mean"], settings["std"])[None])[0].tolist())  # logits, or else the vector
