"""Typed reading of config.json, with FastDeploy's rules of precedence."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from snapshot.core.errors import SnapshotError

# Far above any real model, and low enough to refuse a slip of the keyboard before it fills the memory.
MAX_LENGTH = 2**31
MAX_LAYERS = 20_000
MAX_EXPERTS = 65_536
MAX_EXPERTS_IN_MODEL = 1_000_000
EXPERT_COUNT_FIELDS = ("moe_num_experts", "num_experts", "n_routed_experts")  # FastDeploy takes the first that is set

# FastDeploy has set these from its arguments before it reads `text_config`.
_TOP_LEVEL_ONLY = {"lm_head_fp32", "num_nextn_predict_layers"}


class Config:
    """One object of config.json. A getter without a default refuses a missing field."""

    def __init__(self, values: Mapping[str, Any], path: str = "", source: str = "config.json") -> None:
        self._values = values
        self._path = path
        self._source = source
        self._from_text_config: set[str] = set()

    @classmethod
    def of_model(cls, values: Mapping[str, Any]) -> Config:
        """The fields of `text_config` fill in for those that the top level lacks."""
        config = cls(values)
        if config.get("text_config") is not None:
            text = config.section("text_config")._values
            config._from_text_config = text.keys() - values.keys() - _TOP_LEVEL_ONLY
            config._values = {**values, **{name: text[name] for name in config._from_text_config}}
        return config

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str) -> Any:
        return self._values.get(name)

    def read(self, name: str, kind: Any, expected: str) -> Any:
        """A required field as a `kind`, which `expected` says in words."""
        try:
            return msgspec.convert(self._values[name], kind)
        except (KeyError, msgspec.ValidationError) as error:
            raise self.wrong(name, expected) from error

    def integer(self, name: str, default: int | None = None, *, least: int = 1, most: int = MAX_LENGTH) -> int:
        if name not in self and default is not None:
            return default
        if type(value := self.get(name)) is not int or not least <= value <= most:
            raise self.wrong(name, f"an integer from {least} to {most:,}")
        return value

    def flag(self, name: str, default: bool | None = None) -> bool:
        """FastDeploy only tests a flag's truth, so null and 0 are false."""
        value = self._values.get(name, default)
        if value not in (True, False, None) or (name not in self and default is None):
            raise self.wrong(name, "true or false")
        return bool(value)

    def pair(self, name: str, *, least: int = 1, most: int = MAX_LENGTH) -> tuple[int, int]:
        kind = Annotated[int, Meta(ge=least, le=most)]
        first, second = self.read(name, tuple[kind, kind], f"a list of two integers from {least} to {most:,}")
        return first, second

    def layer_indices(self, name: str) -> list[int]:
        kind = Annotated[list[Annotated[int, Meta(ge=0)]], Meta(max_length=MAX_LAYERS)]
        return list(self.read(name, kind, f"a list of at most {MAX_LAYERS:,} integers, none of them negative"))

    def section(self, name: str) -> Config:
        return Config(self.read(name, dict, "an object"), f"{self._place(name)}.", self._source)

    def wrong(self, name: str, expected: str) -> SnapshotError:
        found = shown(self.get(name)) if name in self else "missing"
        return self.error(name, f"is {found}, but must be {expected}")

    def error(self, name: str, cause: str) -> SnapshotError:
        return SnapshotError(f'{self._source}: "{self._place(name)}" {cause}')

    def _place(self, name: str) -> str:
        return f"text_config.{name}" if name in self._from_text_config else f"{self._path}{name}"


def shown(value: Any) -> str:
    """A value for an error message, as JSON spells it and cut to one short line."""
    text = json.dumps(value, default=repr, skipkeys=True)
    return text if len(text) <= 60 else f"{text[:57]}..."


def is_torch_format(config: Config) -> bool:
    """FastDeploy tells a Hugging Face checkpoint from a Paddle one by how the config names its dtype."""
    if "torch_dtype" in config and "dtype" in config:
        raise SnapshotError(
            'config.json: FastDeploy refuses a config with both "torch_dtype" and "dtype", in "text_config" too. '
            'Keep "torch_dtype" for a Hugging Face checkpoint, or "dtype" for a Paddle one, and delete the other'
        )
    if "torch_dtype" in config:
        return True
    if "dtype" not in config:
        raise SnapshotError(
            'config.json: FastDeploy needs "torch_dtype" or "dtype" to tell the checkpoint\'s format, and fails with '
            'neither, as PaddleFormers often saves it. Add "torch_dtype": "bfloat16" for weights in Hugging Face\'s '
            'layout (what PaddleFormers saves by default), or "dtype": "bfloat16" for weights in Paddle\'s'
        )
    if "transformers_version" not in config:
        return False
    version = re.match(r"v?([0-9]{1,9})\.([0-9]{1,9})(?:\.([0-9]{1,9}))?", str(config.get("transformers_version")))
    if version is None:
        raise config.wrong("transformers_version", 'a version, such as "4.57.0"')
    return tuple(int(part or 0) for part in version.groups()) > (4, 56, 0)
