"""From samples of any sizes to a masked batch, in which the random mask and the padding mask never overlap.

A batch of images of different sizes has three kinds of patches:

    image 0   V M V V M V      V  visible: the encoder's input
    image 1   M V V . . .      M  masked: the decoder's targets
    image 2   . . . . . .      .  padding: dropped first, so it is never masked, encoded or counted in the loss

The valid patches (V and M) are packed into one `[patches, patch_dim]` tensor with segment boundaries, and the mask
ratio applies to each segment's own patch count. Read these modules in order:

    collate    `MaskingCollator`, the entry point, which runs the next two steps
    padding    a padded tensor and its padding mask -> a packed `Batch` of valid patches
    masking    a packed `Batch` and a random mask -> a `MaskedBatch`
    batch      the definitions of `Batch` and `MaskedBatch`

The other modules supply the samples:

    patches    images -> patches on the host, and the dataset protocols
    sampler    the samples of each training step, and their assignment to ranks
    datasets   a `--data` entry -> datasets for training and evaluation; `items` reads in-memory ones
    inputs     texts, pairs and images -> patches, for fine-tuning and inference
    noise      text augmentation

The subpackages handle file formats (`io`), labeled examples (`labeled`), text corpora (`corpus`), text rendering
(`text`) and images (`images`). This file imports nothing, so that the renderer loads without torch.
"""
