"""A word-level language model that reads each word as an image, trained through an inkmae encoder.

python examples/word_language_model.py runs/demo/model [STEPS]
"""

import random
import sys
from collections import Counter

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import inkmae
from inkmae.training.demo import paragraphs

BATCH, LENGTH, VOCABULARY, IGNORED = 16, 16, 500, -100


class LanguageModel(nn.Module):
    def __init__(self, encoder: inkmae.Model) -> None:
        super().__init__()
        self.encoder = encoder
        self.context = nn.GRU(encoder.dim, 128, batch_first=True)
        self.next_word = nn.Linear(128, VOCABULARY + 1)

    def forward(self, words: Tensor, sizes: Tensor) -> Tensor:
        vectors = self.encoder(words, sizes=sizes)  # [B, L, H, W, C] -> [B, L, dim]; padding costs nothing
        return self.next_word(self.context(vectors)[0])


def collate_words(
    sentences: list[list[str]], word_ids: dict[str, int], encoder: inkmae.Model
) -> tuple[Tensor, Tensor, Tensor]:
    """Words padded to the widest and sentences to the longest, each word's size, and the next word's ID."""
    render = encoder.preprocessor.renderer.render
    strips = {(b, i): render(word).pixels for b, words in enumerate(sentences) for i, word in enumerate(words[:-1])}
    height, width = max(strip.shape for strip in strips.values())
    words = torch.zeros(len(sentences), LENGTH, height, width, 1, dtype=torch.uint8)
    sizes = torch.zeros(len(sentences), LENGTH, 2, dtype=torch.long)
    targets = torch.full((len(sentences), LENGTH), IGNORED)
    for (b, i), strip in strips.items():
        words[b, i, :, : strip.shape[1], 0] = torch.from_numpy(strip)
        sizes[b, i] = torch.tensor(strip.shape)
        targets[b, i] = word_ids.get(sentences[b][i + 1], VOCABULARY)
    return words, sizes, targets


def main(directory: str, steps: str = "200") -> None:
    torch.manual_seed(0)
    sentences, generator = [line.split()[: LENGTH + 1] for line in paragraphs()], random.Random(0)
    most_common = Counter(word for words in sentences for word in words).most_common(VOCABULARY)
    word_ids = {word: index for index, (word, _) in enumerate(most_common)}
    model = LanguageModel(inkmae.load(directory)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for step in range(int(steps) + 1):
        words, sizes, targets = collate_words(generator.sample(sentences, BATCH), word_ids, model.encoder)
        loss = F.cross_entropy(model(words, sizes).flatten(0, 1), targets.flatten(), ignore_index=IGNORED)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
