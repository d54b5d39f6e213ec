"""Resolution of a model name to a local path, with a download from the Hugging Face hub if needed."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from ...util.errors import UserError, require
from ...util.settings import read_json
from .files import WEIGHT_FILES, find_weights_file
from .layouts import select_importer

HUB_PREFIX = "hf-hub:"
CONFIG_FILES = ["config.json", "preprocessor_config.json", "processor_config.json"]


def resolve_model_path(name: str) -> Path:
    """Return `name` if that path exists. Otherwise download a hub model's config and weights, and return its path."""
    path = Path(name).expanduser()
    if name and path.exists():
        return path
    require(
        name.startswith(HUB_PREFIX) or is_hub_name(name),
        f'there is no file or directory "{name}". For a model on the Hugging Face hub, write {HUB_PREFIX}OWNER/NAME.',
    )
    name = name.removeprefix(HUB_PREFIX)
    directory = download_files(name, CONFIG_FILES)
    require(
        (directory / "config.json").is_file(), f"{name} has no config.json. Download its checkpoint and pass the file."
    )
    config = read_json(directory / "config.json")
    if "inkmae" in config:
        return download_files(name, [*CONFIG_FILES, "*.safetensors", "fonts/*"])
    select_importer(config, name)
    for file, shards in WEIGHT_FILES.items():
        directory = download_files(name, [*CONFIG_FILES, file, *shards])
        if (directory / file).is_file():
            break
    return find_weights_file(directory).parent


def is_hub_name(name: str) -> bool:
    """Return whether `name` is OWNER/NAME[@REVISION] and not a likely mistyped path, which must not be sent out."""
    name = name.partition("@")[0]
    path = Path(name)
    return (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) is not None
        and not path.parent.exists()
        and path.suffix not in (".pth", ".pt", ".bin", ".safetensors", ".json")
    )


def download_files(name: str, patterns: list[str]) -> Path:
    """Download the files that match `patterns`, and return their directory. Offline, the client uses its cache."""
    repository, _, revision = name.partition("@")
    options: dict[str, Any] = {"revision": revision} if revision else {}
    try:
        return Path(snapshot_download(repository, allow_patterns=patterns, **options))
    except GatedRepoError as error:
        raise UserError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except RepositoryNotFoundError as error:
        raise UserError(
            f"{name} is neither a path nor a public model on the hub. Check the spelling, or run `hf auth login`."
        ) from error
    except Exception as error:  # the client's transport errors share no base class, and differ between its versions
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"{name} is not a path, and the hub did not return it ({cause}). Check the name and the connection."
        ) from error
