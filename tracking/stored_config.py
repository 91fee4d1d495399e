"""A run's settings: as its marker records them, and as `config.yaml` has them, which users edit."""

import functools
from collections.abc import Callable
from pathlib import Path

from ..configs.changes import refuse_changes, unresumable
from ..configs.loading import RUN_MARKER, Overrides, dump_config, load_run_config
from ..configs.schema import Config
from ..configs.yaml_text import MAX_BYTES
from ..core.errors import ConfigError
from ..storage.files import patiently


class StoredConfig:
    """The settings in a run folder. Each property raises ConfigError if it has none to give.

    `record` is the text of the config with which the run last trained. Older runs have none, so
    their `config.yaml` has to be believed. `notice` is told of a file that is not whole.
    """

    def __init__(self, path: Path, record: str | None, notice: Callable[[str], None]) -> None:
        self._path, self._record, self._notice = path, record or "", notice
        self.way_back = f"Correct {path}, or delete it to go on with the run's own settings."
        self._seems_cut = f"{path} seems cut, since it lacks `stop` and `cluster`"
        try:
            self.recorded = load_run_config(record) if record else None
        except ConfigError as error:
            self._record, self.recorded = "", None
            notice(f"{path.with_name(RUN_MARKER)} is damaged (in its config, {error})")

    @property
    def trained(self) -> Config:
        """What the run's weights, replay and scores come from, whatever the file says."""
        return self.recorded or self.current

    @functools.cached_property
    def current(self) -> Config:
        """What the file says. The record stands in for one that is not whole."""
        if self.recorded is None:
            if _lacks_its_end(config := self._parse()):
                self._notice(self._seems_cut)
            return config
        try:
            config = self._parse()
        except ConfigError as error:
            self._notice(f"{error}\nUsing the settings that the run has recorded.")
            return self.recorded
        if edits := unresumable(config, self.recorded):
            self._notice(f"{self._path} was edited: {edits}")
        return config

    def requested(self, overrides: Overrides = ()) -> Config:
        """What a resume is asked for: the file, then `overrides`. Mistakes in either are errors."""
        try:
            config = self._parse()
        except ConfigError as error:
            raise ConfigError(f"{error}\n{self.way_back}" if self._record else str(error)) from None
        if not self._record and _lacks_its_end(config):
            raise ConfigError(f"{self._seems_cut}. The run has no other record, so restore it.")
        return load_run_config(self._text, overrides, self._record) if overrides else config

    def check_unedited(self) -> None:
        """For a start with settings from elsewhere, which would drop the file's edits silently."""
        self.check_changes(self.current, self.trained)

    def check_changes(self, config: Config, trained: Config) -> None:
        if changes := unresumable(config, trained):
            raise refuse_changes(changes, self.way_back if self.current != self.trained else "")

    def text_for(self, config: Config) -> str:
        """`config` as the file should hold it: in the user's own words, if those say the same."""
        text = self._text.decode(errors="replace")
        try:
            same = load_run_config(text).model_dump() == config.model_dump()
        except ConfigError:
            same = False
        return text if same else dump_config(config)

    @functools.cached_property
    def _text(self) -> bytes:
        record = self._record.encode()
        try:
            text = patiently(self._path, _read_start)
        except OSError as error:
            fault = f"{self._path} cannot be read ({error.strerror})"
            if not record:
                raise ConfigError(f"{fault}, and the run has no other record of it") from None
        else:
            # A cut file can be valid YAML, in which defaults would silently replace the rest.
            if not (record and record.startswith(text)) or text.strip() == record.strip():
                return text
            fault = f"{self._path} is cut"
        self._notice(f"{fault}. Using the settings that the run has recorded.")
        return record

    def _parse(self) -> Config:
        text = self._text
        try:
            return load_run_config(text, record=self._record)
        except ConfigError as error:
            raise ConfigError(f"{self._path} is not valid: {error}") from None


def _read_start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def _lacks_its_end(config: Config) -> bool:
    """Every release writes these two sections, and writes them last."""
    return not config.model_fields_set & {"stop", "cluster"}
