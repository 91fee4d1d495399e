"""Commands that write a config, or try one."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from ..storage.drafts import check_output
from . import terminal
from .arguments import AsJson, ConfigName, Overrides

commands = Typer()


@commands.command()
def presets() -> None:
    """List the presets."""
    from ..configs.loading import describe_presets

    for name, text in describe_presets().items():
        print(f"{name:24}{text}")


@commands.command()
def init(
    file: Annotated[Path, Argument(help="The config to write, such as my.yaml.")],
    overrides: Overrides = [],
    preset: Annotated[str | None, Option(help="Start from this preset or file.")] = None,
) -> None:
    """Write a config with every key and its meaning, and a JSON Schema for editors."""
    from ..tools.scaffold import SCHEMA, write_config

    write_config(check_output("FILE", file, ".yaml", ".yml"), preset, overrides)
    print(f"wrote {file} and {SCHEMA}. Try it with `qtroupe check {file}`.")


@commands.command()
def check(config: ConfigName, overrides: Overrides = [], as_json: AsJson = False) -> None:
    """Try the environment and one update, and show spaces, network, memory and likely mistakes."""
    from ..tools.check import check, format_check

    show = terminal.printer(as_json)
    show(check(config, overrides), format_check)


@commands.command()
def profile(
    config: ConfigName,
    overrides: Overrides = [],
    seconds: Annotated[float, Option(help="How long to measure, once it trains.")] = 10.0,
    as_json: AsJson = False,
) -> None:
    """Run briefly, show where each role's time goes, and suggest what would speed it up."""
    from ..tools.profile import format_profile, profile

    show = terminal.printer(as_json)
    show(profile(config, overrides, seconds), format_profile)
