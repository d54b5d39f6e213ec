"""Loading of a model together with the decoder and the config of its pretraining run."""

from pathlib import Path
from typing import Any

import torch
import yaml

from ..models.config import DecoderConfig, EncoderConfig, check_depth
from ..models.mae import MaskedAutoencoder
from ..util.errors import UserError, wrap_config_errors
from ..util.settings import load_dataclass
from ..util.tensors import check_weights, read_tensors
from . import checkpoints
from .model import Model
from .model_config import ModelDirectory, find_model_directory, locate_model
from .serialization import build_default_model, load_checkpoint_weights, load_model_directory, read_encoder_config


def read_pretraining_config(directory: ModelDirectory | None) -> dict[str, Any]:
    """Return the config.yaml of the pretraining run that a model directory belongs to, or {} if there is none."""
    if directory is None or directory.path.resolve().name != "model":
        return {}
    file = directory.path.resolve().with_name("config.yaml")
    try:
        settings = yaml.safe_load(file.read_bytes()) if file.is_file() else {}
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is damaged. Restore it from a copy.") from error
    return settings if isinstance(settings, dict) and "decoder" in settings else {}


def _find_decoder(directory: ModelDirectory) -> tuple[Path, DecoderConfig] | None:
    """Return the checkpoint that contains the decoder of a model's run, and its config, or None if there is none."""
    settings = read_pretraining_config(directory)
    if not settings:
        return None
    run_directory = directory.path.resolve().parent
    checkpoint = directory.checkpoint or checkpoints.find_latest_checkpoint(run_directory / "checkpoints")
    weights = read_tensors(checkpoint / "weights.safetensors") if checkpoint else {}
    if not checkpoint or not any(name.startswith("decoder.") for name in weights):
        return None  # a run without a pixel loss saves no decoder
    with wrap_config_errors(run_directory / "config.yaml"):
        return checkpoint, load_dataclass(DecoderConfig, settings["decoder"], "decoder")


def read_model_configs(name: str | Path) -> tuple[EncoderConfig, DecoderConfig | None]:
    """Return the configs of what `load_autoencoder` loads. Only an external checkpoint is built as a model for this."""
    if directory := find_model_directory(locate_model(name)):
        stored_decoder = _find_decoder(directory)
        return read_encoder_config(directory), stored_decoder and stored_decoder[1]
    model, autoencoder = load_autoencoder(name)
    return model.encoder.config, autoencoder.config if autoencoder else None


def load_autoencoder(name: str | Path) -> tuple[Model, MaskedAutoencoder | None]:
    """Return a model, and its autoencoder if its run's checkpoints or the external checkpoint contain a decoder."""
    location = locate_model(name)
    directory = find_model_directory(location)
    if directory is None:
        from ..models.pretrained import import_checkpoint  # imports timm

        imported = import_checkpoint(location)
        return build_default_model(imported.encoder), imported.autoencoder
    model = load_model_directory(directory)
    if not (stored_decoder := _find_decoder(directory)):
        return model, None
    checkpoint, config = stored_decoder
    weights = read_tensors(checkpoint / "weights.safetensors")
    decoder = {name.removeprefix("decoder."): value for name, value in weights.items() if name.startswith("decoder.")}
    with wrap_config_errors(directory.path.resolve().with_name("config.yaml")):
        check_depth(config.depth, weights)
        with torch.device("meta"):  # allocate nothing until the weights have confirmed the config
            meta_decoder = MaskedAutoencoder(model.encoder, config).decoder
    check_weights(meta_decoder, decoder, f"The decoder in {checkpoint}")
    autoencoder = MaskedAutoencoder(model.encoder, config)
    load_checkpoint_weights(autoencoder, checkpoint)
    return model, autoencoder
