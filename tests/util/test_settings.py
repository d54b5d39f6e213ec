"""Settings from flags, from Python and from stored JSON."""

from dataclasses import dataclass, field

import pytest

from inkmae.cli.arguments import read_flags
from inkmae.models.config import EncoderConfig
from inkmae.training.pretraining.config import PretrainConfig
from inkmae.util.errors import UserError
from inkmae.util.parsing import build_settings, normalize_settings
from inkmae.util.settings import load_dataclass


@dataclass(frozen=True)
class CustomConfig(PretrainConfig):
    replace_fraction: float = 0.15
    """Fraction of the words to replace."""
    widths: "list[int]" = field(default_factory=list)
    separator: str | None = None


def parse_config(*arguments):
    return build_settings(CustomConfig, normalize_settings(CustomConfig, read_flags(CustomConfig, arguments, "usage")))


def test_fields_of_a_config_subclass_are_flags(capsys):
    config = parse_config("--replace_fraction", "0.3", "--widths", "1", "2", "--encoder.depth", "3")
    assert (type(config), config.replace_fraction, config.widths, config.encoder.depth) == (
        CustomConfig,
        0.3,
        [1, 2],
        3,
    )
    with pytest.raises(UserError, match="replace_fraction"):
        parse_config("--replace_fraction", "many")
    with pytest.raises(SystemExit):
        parse_config("--help")
    help_text = " ".join(capsys.readouterr().out.split())
    assert "Fraction of the words to replace." in help_text and "--separator" in help_text
    assert "CustomConfig(" not in help_text


@pytest.mark.parametrize("value", ["#", "#tags", "~", "[", "007", "null"])
def test_optional_strings_are_not_parsed_as_yaml(value):
    config = parse_config("--separator", value, f"--teacher.model={value}")
    assert config.separator == config.teacher.model == (None if value == "null" else value)


@pytest.mark.parametrize(
    ("values", "message"),
    [({"channels": True}, "Choose one of 1, 3"), ({"dim": "8"}, "expected int"), ({"size": 1}, "does not know")],
)
def test_invalid_stored_settings_are_named(values, message):
    with pytest.raises(UserError, match=message):
        load_dataclass(EncoderConfig, values, "encoder")
