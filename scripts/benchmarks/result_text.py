"""How benchmarks name their results, and print them."""

import urllib.parse
from typing import Any


def label_of(*parts: str, **options: float | None) -> str:
    given = [f"{name}={value:g}" for name, value in options.items() if value]
    return urllib.parse.quote(",".join([*parts, *given]), safe=",=[]")


def text(value: Any) -> str:
    match value:
        case {"mean": mean, "standard_error": error}:
            return f"{mean:.3g} ± {error:.2g}"
        case dict():
            return "(" + ", ".join(f"{key} {text(one)}" for key, one in value.items()) + ")"
        case list():
            return "[" + ", ".join(map(text, value)) + "]"
        case float():
            return f"{value:.4g}"
    return str(value)
