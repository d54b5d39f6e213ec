"""Classify texts with onnxruntime and inkmae's renderer, without torch. onnx_export.py makes the ONNX file.

python examples/onnx_classify.py runs/classify/model classifier.onnx "Some text" "Another"
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime

import inkmae

directory, onnx_path, *texts = sys.argv[1:]
config = json.loads(Path(directory, "config.json").read_text(encoding="utf-8"))
mean, std = (np.array(config["pretrained_cfg"][name])[:, None, None] for name in ("mean", "std"))
session = onnxruntime.InferenceSession(onnx_path)

for text in texts:
    pixels = (inkmae.render(text, model=directory).pixels / 255 - mean) / std  # [channels, height, width]
    logits = session.run(None, {"pixels": pixels[None].astype(np.float32)})[0][0]
    print(json.dumps({"label": config["label_names"][logits.argmax()], "logits": logits.tolist()}))
