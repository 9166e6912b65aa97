"""The settings of a preprocessing job."""

from dataclasses import asdict, dataclass
from typing import Any

from megatron_ext.errors import ConfigError, one_of, whole
from megatron_ext.preprocess.inputs import FORMATS

MAX_DOCUMENT_BYTES = 64 << 20
MAX_NESTING = 256
TEXT_UNITS = ("file", "paragraph", "line")
ON_ERROR = ("refuse", "skip")


@dataclass(frozen=True)
class Options:
    json_keys: tuple[str, ...]
    append_eod: bool
    eod_token: int | None
    dtype: str
    input_format: str
    text_unit: str
    max_document_bytes: int
    on_error: str

    def __post_init__(self) -> None:
        keys = self.json_keys
        if not keys or len(set(keys)) < len(keys) or not all(key and "/" not in key for key in keys):
            raise ConfigError(
                f"json_keys become part of file names, so they must differ and have no slash; got {keys}."
            )
        one_of("input_format", self.input_format, FORMATS)
        one_of("text_unit", self.text_unit, TEXT_UNITS)
        one_of("on_error", self.on_error, ON_ERROR)
        whole("max_document_bytes", self.max_document_bytes)

    def describe(self) -> dict[str, Any]:
        """Without `on_error`: work that met no bad line holds under either setting."""
        return {key: list(v) if key == "json_keys" else v for key, v in asdict(self).items() if key != "on_error"}
