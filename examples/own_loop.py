"""A training loop of your own on padded word images: accelerate launch examples/own_loop.py OUTPUT [EPOCHS]"""

import sys

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import inkmae

SENTENCES = ["a masked autoencoder reconstructs hidden patches", "padding never reaches the encoder", "short"] * 32


def collate_words(sentences: list[str]) -> inkmae.MaskedBatch:
    """Pad the images of the words to [B, L, H, W, C], and mask the valid patches."""
    words = {(b, i): word for b, sentence in enumerate(sentences) for i, word in enumerate(sentence.split())}
    images = torch.zeros(len(sentences), 8, 16, 128, 1)
    sizes = torch.zeros(len(sentences), 8, 2, dtype=torch.long)  # height and width; 0 for an empty slot
    for (b, i), word in words.items():
        pixels = torch.from_numpy(inkmae.render(word).pixels)
        images[b, i, :, : pixels.shape[1], 0] = pixels / 127.5 - 1  # floats count as normalized
        sizes[b, i] = torch.tensor(pixels.shape)
    return collator(images, sizes=sizes)


if __name__ == "__main__":
    accelerator = Accelerator()
    collator = inkmae.MaskingCollator(seed=accelerator.process_index)
    torch.manual_seed(0)
    encoder = inkmae.Encoder(inkmae.EncoderConfig(dim=64, depth=2, heads=2))
    model = inkmae.MaskedAutoencoder(encoder, inkmae.DecoderConfig(dim=64, depth=1, heads=2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = DataLoader(SENTENCES, batch_size=16, shuffle=True, collate_fn=collate_words)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)  # the loader calls batch.to(device)

    for epoch in range(int(sys.argv[2]) if len(sys.argv) > 2 else 20):
        for batch in loader:
            loss = model(batch) / len(batch.targets)  # the model sums over the masked patches
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}")
    if accelerator.is_main_process:
        inkmae.save(accelerator.unwrap_model(model), sys.argv[1])  # timm.create_model(f"local-dir:{OUTPUT}") loads it
