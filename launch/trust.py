"""Which of the code that a stored run names may be imported and called.

A run from someone else could name any function, with any arguments. So a stored run may call only
stock parts, what the modules that the user allows define, and what this user started it with.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from ..configs.env import EnvConfig
from ..configs.import_paths import (
    MODULE_FOLDERS,
    STRANGERS_FOLDER,
    ImportPath,
    add_module_folders,
    find_user_modules,
    is_import_path,
)
from ..configs.loading import Overrides, Source, load_config
from ..configs.run import StartConfig
from ..configs.schema import Config
from ..core.errors import ConfigError
from ..storage.files import state_folder, user_path
from ..tracking.provenance import was_started_here
from ..tracking.run_folder import DEMONSTRATIONS
from ..tracking.stored_run import StoredRun

ALLOW_VARIABLE = "QTROUPE_ALLOW"
Allow = str | Collection[str]

# Modules that register environments when they are imported, as in `ale_py:ALE/Pong-v5`.
_REGISTERING = ("ale_py", "gymnasium", "minatar.gym", "minigrid", "mpe2", "popgym")
# Packages whose classes call nothing that their arguments name. Their functions may.
_STOCK_PACKAGES = (
    "gymnasium.envs",
    "gymnasium.wrappers",
    "minigrid.envs",
    "minigrid.wrappers",
    "popgym.envs",
    "popgym.wrappers",
    "qtroupe.agents",
    "torch.optim",
)
_THE_RUN = ImportPath("")  # whose record says that a run is the user's, whatever it names
_WRITING_FILES = "RecordVideo"
_NAMING_ANOTHER = ("GymV21Environment", "GymV26Environment")  # whose `env_id` may name a module


def named_code(config: Config) -> list[ImportPath]:
    """Everything that a config has imported by name, with the arguments that it gets."""
    named = [path for _, path in config.agent_import_paths + config.opponent_paths]
    named += [*named_by_env(config.env), *named_by_env(config.evaluation_env)]
    teacher = config.start.demonstrations
    return named + ([teacher] if teacher and is_import_path(teacher.id) else [])


def named_by_env(env: EnvConfig) -> list[ImportPath]:
    """The part of `named_code` that makes one environment."""
    imports = ":" in env.id or env.id.startswith(_NAMING_ANOTHER)
    return [*[ImportPath(env.id, env.kwargs)] * imports, *env.wrappers]


def remember_run(run: StoredRun, config: Config) -> None:
    """Records that this user has started the run with `config`, wherever its folder may go."""
    with contextlib.suppress(OSError, ConfigError):  # in its place, it is known without this
        for path in [_THE_RUN, *named_code(config)]:
            record = _record_of(run, path)
            record.parent.mkdir(exist_ok=True)
            record.touch()
        # Here and not in the run, where a stranger could choose what is imported.
        _record_of(run, _THE_RUN).write_bytes(os.fsencode(os.environ.get(MODULE_FOLDERS, "")))


def check_trusted(run: StoredRun, named: Iterable[ImportPath], allow: Allow = ()) -> None:
    """Raises ConfigError unless the run may call all that is `named`.

    Nothing is imported but stock packages and the modules in `allow` and in `$QTROUPE_ALLOW`.
    """
    modules = [allow] if isinstance(allow, str) else [*allow]
    modules += os.environ.get(ALLOW_VARIABLE, "").replace(",", " ").split()
    with contextlib.suppress(OSError):
        add_module_folders(os.fsdecode(_record_of(run, _THE_RUN).read_bytes()).split(os.pathsep))
    unknown = [path for path in (_THE_RUN, *named) if not _record_of(run, path).exists()]
    if not unknown or was_started_here(run.folder, run.starts):
        return
    if _THE_RUN in unknown:
        _guard_working_directory(run, is_allowed=bool(modules))
    unknown = [path for path in unknown if path != _THE_RUN and not _is_stock(path)]
    if any(path.module in modules for path in unknown):
        find_user_modules()
    if refused := [path for path in unknown if not path.comes_from(modules)]:
        raise ConfigError(_refusal(run, refused, modules))


def check_going_on(
    run: StoredRun, allow: Allow, source: Source | None = None, overrides: Overrides = ()
) -> None:
    """`check_trusted` for training. What the user's own `source` names is theirs to trust."""
    given = set()
    is_file = isinstance(source, str | Path)
    if source and not (is_file and user_path(source).resolve() == run.folder.config.resolve()):
        with contextlib.suppress(ConfigError):  # the command will say what is wrong with it
            given = {path.id for path in named_code(load_config(source, overrides))}
    configs = run.config.trained, run.config.current
    if run.origin(DEMONSTRATIONS):  # so that their teacher is not called, and may be gone
        configs = [one.model_copy(update={"start": StartConfig()}) for one in configs]
    stored = [path for config in configs for path in named_code(config)]
    check_trusted(run, [path for path in stored if path.id not in given], allow)


def check_playing(run: StoredRun, used: Iterable[ImportPath], allow: Allow) -> None:
    """`check_trusted` for what a command will use, as far as that comes from the run's config."""
    names = {path.id for path in used}
    check_trusted(run, [one for one in named_code(run.config.current) if one.id in names], allow)


def _guard_working_directory(run: StoredRun, is_allowed: bool) -> None:
    """Libraries try imports, as torch does `dill`, which files in a stranger's run could answer."""
    with contextlib.suppress(OSError):
        if Path.cwd().is_relative_to(run.folder.path.resolve()):
            os.environ[STRANGERS_FOLDER] = "" if is_allowed else str(Path.cwd())  # for roles too


def _record_of(run: StoredRun, path: ImportPath) -> Path:
    """The arguments count too, since someone could send a user's own run back with others."""
    arguments = json.loads(json.dumps(path.kwargs, default=repr, skipkeys=True))  # keys as text
    call = json.dumps([run.id, path.id, arguments], sort_keys=True)
    return state_folder() / "started" / hashlib.sha256(call.encode()).hexdigest()


def _is_stock(path: ImportPath) -> bool:
    """Whether it is an environment or a part that comes with qtroupe or with its libraries."""
    name = path.id.rpartition(":")[2]
    if path.id.count(":") != 1 or name.startswith(_NAMING_ANOTHER):
        return False
    if path.module in _REGISTERING and not is_import_path(path.id):
        return True
    if not (_in_stock_package(path.module) and name.isidentifier()):
        return False
    try:
        found = path.target()
    except Exception:  # such as for a library that it needs
        return False
    is_class = isinstance(found, type) and _in_stock_package(found.__module__)
    return is_class and name != _WRITING_FILES


def _in_stock_package(module: str) -> bool:
    inside = any(f"{module}.".startswith(f"{package}.") for package in _STOCK_PACKAGES)
    return inside and "._" not in module


def _refusal(run: StoredRun, refused: list[ImportPath], allowed: list[str]) -> str:
    names = " and ".join(dict.fromkeys(repr(path.id)[1:-1] for path in refused))
    # A module that is allowed already has only imported the name, from the one that defines it.
    modules = sorted({path.home() if path.module in allowed else path.module for path in refused})
    options = " ".join(f"--allow {repr(module)[1:-1]}" for module in modules)
    return (
        f"{run.folder.path} would run {names}, and is not known as a run that you started. If you "
        f"trust it, allow the modules that define them: {options}, or allow={modules} in Python."
    )
