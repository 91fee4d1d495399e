"""Scores and other numbers as people read them."""

from collections.abc import Iterator, Sequence


def readable(value: float, digits: int = 4) -> str:
    """A number with `digits` significant digits, or all of its whole part: 49.5, or -7,890."""
    short = f"{value:.{digits}g}"
    return f"{value:,.0f}" if min(1000, 10**digits) <= abs(float(short)) < 1e15 else short


def with_error(mean: float, standard_error: float | None, between: str = " ") -> str:
    """A mean and its standard error, if that is known and not 0: 480.2 ± 3.1."""
    if not standard_error:
        return readable(mean)
    return f"{readable(mean)}{between}± {readable(standard_error, 2)}"


def caveats(
    episodes: int, distinct: int | None, in_order: bool, seatings: int = 0
) -> Iterator[tuple[str, str]]:
    """What to tell the user where a score's episodes are no ordinary sample, each with a topic.

    A small game with sides has few distinct episodes, however it is played. So there, they are
    few only if each of the `seatings` may have repeated one.
    """
    if distinct and 2 * distinct <= episodes and distinct <= (seatings or distinct):
        few = f"{distinct:,} of the {episodes:,} episodes {'is' if distinct == 1 else 'are'}"
        yield "distinct", f"only {few} distinct, so the score covers few starts and little luck"
    if in_order:
        played = f"moves on at each reset, whatever the seed, so it played {episodes:,} in order"
        advice = "if reset(seed=…) chooses the episode, or if each covers all episodes"
        yield "order", f"the environment {played}. Scores compare fairly {advice}."


def aligned(table: Sequence[Sequence[str]], gap: str = "  ") -> list[str]:
    """The rows as lines, with their cells in columns."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [gap.join(map(str.ljust, row, widths)).rstrip() for row in table]
