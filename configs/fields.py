"""The types of configuration values, and the base of every section."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, TypeAdapter

from ..core.import_paths import ImportPath, is_import_path


def _whole(value: Any) -> Any:
    """YAML reads `2e6` as a float, but people write it for a count."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _bytes(value: Any) -> Any:
    return int(TypeAdapter(ByteSize).validate_python(value)) if isinstance(value, str) else value


def _part(value: Any) -> Any:
    value = {"id": value} if isinstance(value, str) else value
    if (
        isinstance(value, dict)
        and value.keys() <= {"id", "kwargs"}
        and is_import_path(str(value.get("id")))
    ):
        if json.loads(json.dumps(value, default=repr)) != value:  # as a policy file keeps it
            raise ValueError("should have only text as keys, and only plain values")
        return value
    raise ValueError("should be my_module:name, or {id: my_module:name, kwargs: {…}}")


ImportPathField = Annotated[ImportPath, BeforeValidator(_part)]
Count = Annotated[int, Field(strict=True, lt=2**63), BeforeValidator(_whole)]
Positive = Annotated[Count, Field(ge=1)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
Bytes = Annotated[Positive, BeforeValidator(_bytes)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)
