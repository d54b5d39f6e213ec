"""Export a model directory through timm to one ONNX file that takes a strip of any width.

python examples/onnx_export.py runs/classify/model classifier.onnx
"""

import sys

import timm
import torch

directory, output = sys.argv[1:]
model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
channels = model.pretrained_cfg["input_size"][0]
patch_height, patch_width = model.get_patch_size()

example = torch.zeros(1, channels, patch_height, 8 * patch_width)
width = patch_width * torch.export.Dim("patches")
torch.onnx.export(model, (example,), output, input_names=["pixels"], dynamic_shapes=[{3: width}], external_data=False)
