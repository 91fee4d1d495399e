"""The user's own classes and functions, named as `my_module:name`."""

import copy
import functools
import importlib
import os
import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError, suggest
from ..processes.user_code import OwnDirectory

MAIN = "__main__"
STRANGERS_FOLDER = "QTROUPE_STRANGERS_FOLDER"  # a working directory to keep off the import path
MODULE_FOLDERS = "QTROUPE_MODULE_FOLDERS"  # of the config files that have a module beside them


@dataclass(frozen=True)
class ImportPath:
    """A class or function by name, with its arguments. A name with no module is a built-in."""

    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def built_in(self) -> bool:
        return ":" not in self.id

    @property
    def module(self) -> str:
        return self.id.partition(":")[0]

    def lies_in(self, folder: Path) -> bool:
        """Whether its module is a file or a package in the folder."""
        name = self.module.partition(".")[0]
        places = (folder / name, folder / f"{name}.py")
        return not self.built_in and name.isidentifier() and any(map(os.path.exists, places))

    def comes_from(self, modules: Collection[str]) -> bool:
        """Whether it is defined in one of them, and not just imported there. Imports no other."""
        if self.module not in modules:
            return False
        return any(f"{self.home()}.".startswith(f"{module}.") for module in modules)

    def target(self) -> Any:
        """Imports its module, and gives what has its name there, or None."""
        return _inside(import_for("allow", self.id, self.module), self.id.partition(":")[2])

    def home(self) -> str:
        """The module that defines it. That of `my_module:MyEnv-v0`, which is no function, is its
        own."""
        found = self.target()
        return str(getattr(found, "__module__", None)) if callable(found) else self.module

    def bind(self, key: str) -> Callable[..., Any]:
        """Imports it, and binds a copy of its arguments. Errors name the setting `key`."""
        return functools.partial(find(self.id, key), **copy.deepcopy(self.kwargs))


def find_user_modules() -> None:
    """Makes the modules in the working directory and beside config files importable.

    They come last on the path, so that a user's `random.py` shadows nothing. A stranger's run
    stays off it.
    """
    for folder in (str(Path.cwd()), *_module_folders()):
        if folder not in (*sys.path, os.environ.get(STRANGERS_FOLDER)):
            sys.path.append(folder)


def _module_folders() -> list[str]:
    return [one for one in os.environ.get(MODULE_FOLDERS, "").split(os.pathsep) if one]


def add_module_folders(folders: Iterable[Path | str]) -> None:
    """Notes them for `find_user_modules`, here and in every process that starts from now on."""
    if added := [str(one) for one in folders if one]:
        os.environ[MODULE_FOLDERS] = os.pathsep.join(dict.fromkeys([*added, *_module_folders()]))


def is_import_path(text: str) -> bool:
    module, colon, name = text.partition(":")
    return bool(colon) and all(word.isidentifier() for word in f"{module}.{name}".split("."))


def import_for(
    key: str,
    name: str,
    module: str,
    advice: str = "Put it in the working directory or on PYTHONPATH.",
) -> Any:
    if not all(part.isidentifier() for part in module.split(".")):
        raise ConfigError(f"{key}: {module!r} in {name} should be a module's name, not a path")
    try:
        with OwnDirectory(module):
            return importlib.import_module(module)
    except SystemExit as error:
        raise ConfigError(exited(key, f"importing {module}", error)) from None
    except ModuleNotFoundError as error:
        if error.name and not f"{module}.".startswith(f"{error.name}.") and "." not in module:
            advice = f"Install the package that has {error.name}."
        raise ConfigError(f"{key}: cannot import {module} for {name}: {error}. {advice}") from None


def exited(key: str, during: str, error: SystemExit) -> str:
    return (
        f"{key}: {during} exited the program ({error.code}). Your code gets no command-line "
        "arguments here, so give each a default, or take it as one of its kwargs."
    )


def find(path: str, key: str) -> Callable[..., Any]:
    """Imports the class or function at `my_module:name`. Errors name the setting `key`."""
    module, colon, name = path.partition(":")
    if not colon:
        raise ConfigError(f"{key}: {path!r} is not built in, and should look like my_module:name")
    imported = import_for(key, path, module)
    if callable(found := _inside(imported, name)):
        return found
    if module == MAIN:
        raise ConfigError(only_inline(key, path))
    raise ConfigError(
        f"{key}: {module} has no class or function {name}.{suggest(name, dir(imported))}"
    )


def path_of(thing: Any, key: str) -> str:
    module, name = getattr(thing, "__module__", ""), getattr(thing, "__qualname__", "")
    if _inside(sys.modules.get(module), name) is not thing:
        raise ConfigError(
            f"{key}: {name or type(thing).__name__} cannot be imported by name. Give a class or a "
            "function from the top level of a module, and its arguments as kwargs."
        )
    return f"{module}:{name}"


def only_inline(key: str, path: str) -> str:
    return (
        f"{key}: {path.partition(':')[2]} was defined in a script or notebook, and exists only "
        "there. Train from there with inline=True, or move it to a module of its own."
    )


def _inside(holder: Any, name: str) -> Any:
    return functools.reduce(lambda outer, word: getattr(outer, word, None), name.split("."), holder)
