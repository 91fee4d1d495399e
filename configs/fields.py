"""The types of configuration values, and the base of every section."""

import json
import re
import reprlib
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainSerializer,
    TypeAdapter,
)

from ..core.figures import MAX_NAME_LENGTH, is_name
from .import_paths import ImportPath, is_import_path


def whole(value: Any) -> Any:
    """A float that is a whole number, as an int. YAML reads the count `2e6` as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not re.fullmatch(r"\s*[\d.]+\s*[A-Za-z]*\s*", value):  # ByteSize would drop the rest
        raise ValueError("should be a size such as 1.5 GiB, with no commas")
    return int(TypeAdapter(ByteSize).validate_python(value))


def _import_path_or(*built_in: str, any_word: bool = False) -> BeforeValidator:
    """Reads `NAME` or `{id: NAME, kwargs: {…}}`. With `any_word`, others check a bare name."""

    def read(value: Any) -> Any:
        value = {"id": value} if isinstance(value, str) else value
        if isinstance(value, dict) and value.keys() <= {"id", "kwargs"}:
            if "id" not in value:
                raise ValueError("has arguments, so set it to the name of what they are for too")
            name = str(value["id"])
            if name in built_in or is_import_path(name) or (any_word and name.isidentifier()):
                if json.loads(json.dumps(value, default=repr)) != value:  # as policy files keep it
                    raise ValueError("should have only text as keys, and only plain values")
                return value
        names = "".join(f"{name}, " for name in built_in) or "a built-in name, " * any_word
        raise ValueError(
            f"should be {names}my_module:name, or {{id: my_module:name, kwargs: {{…}}}}"
        )

    return BeforeValidator(read)


def _function_or_dataset(value: Any) -> Any:
    if isinstance(value, str) and value.strip():
        return {"id": value}
    return _import_path_or().func(value)  # pyright: ignore


def _figure_name(text: str) -> str:
    if not is_name(name := text.removeprefix("info/")):
        raise ValueError(f"should be a name from info, of up to {MAX_NAME_LENGTH} characters")
    return name


_SHORTEST_FORM = PlainSerializer(lambda path: vars(path) if path.kwargs else path.id)

ImportPathField = Annotated[ImportPath, _import_path_or()]
_CORES = ["lstm", "gru", "attention", "linear", "hybrid"]
_OPTIMIZERS = ["adam", "adamw", "rmsprop", "sgd"]
AlgorithmName = Annotated[ImportPath, _import_path_or(any_word=True), _SHORTEST_FORM]
CoreName = Annotated[ImportPath, _import_path_or(*_CORES), _SHORTEST_FORM, Field(examples=_CORES)]
OptimizerName = Annotated[
    ImportPath, _import_path_or(*_OPTIMIZERS), _SHORTEST_FORM, Field(examples=_OPTIMIZERS)
]
Demonstrations = Annotated[ImportPath, BeforeValidator(_function_or_dataset), _SHORTEST_FORM]
FigureName = Annotated[str, AfterValidator(_figure_name)]
Count = Annotated[int, Field(strict=True, lt=2**63), BeforeValidator(whole)]
Positive = Annotated[Count, Field(ge=1)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
Bytes = Annotated[Positive, BeforeValidator(_bytes)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


def explain(key: str, problem: Any) -> str:
    """One of pydantic's errors, as a line that names the key and the value."""
    text = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "missing":
        return f"{key}: this is required"
    text = text.replace("a valid tuple", "a list").replace("a valid array", "a list")
    return f"{key.removesuffix('.')}: {text} (got {reprlib.repr(problem['input'])})"
