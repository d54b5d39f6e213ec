"""Pretrain on a torch Dataset of images of many sizes: python examples/own_dataset.py [flags of main_pretrain.py]"""

import random

from PIL import Image, ImageDraw
from torch.utils.data import Dataset

import inkmae


class Discs(Dataset):
    """An index must always return the same image. Random crops and flips are `--augment.*`, which resume exactly."""

    def __len__(self) -> int:
        return 300

    def __getitem__(self, index: int) -> Image.Image:
        generator = random.Random(index)
        width, height = generator.randint(40, 200), generator.randint(40, 200)
        image = Image.new("RGB", (width, height), "white")
        for _ in range(5):
            center = generator.randrange(width), generator.randrange(height)
            ImageDraw.Draw(image).circle(center, generator.randint(10, 50), tuple(generator.randbytes(3)))
        return image


if __name__ == "__main__":
    settings = {"config": "demo", "data": [Discs()], "mask": {"kind": "block"}, "output": "runs/discs"}
    run = inkmae.pretrain(**settings | inkmae.flags("pretrain"))
    print(run.metrics, run.model.embed([Discs()[0]]).shape)
