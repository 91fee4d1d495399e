"""Scores and other numbers as people read them."""


def readable(value: float, digits: int = 4) -> str:
    """A number with `digits` significant digits, or all of its whole part: 49.5, or -7,890."""
    short = f"{value:.{digits}g}"
    return f"{value:,.0f}" if min(1000, 10**digits) <= abs(float(short)) < 1e15 else short


def with_error(mean: float, standard_error: float | None, between: str = " ") -> str:
    """A mean and its standard error, if that is known and not 0: 480.2 ± 3.1."""
    if not standard_error:
        return readable(mean)
    return f"{readable(mean)}{between}± {readable(standard_error, 2)}"


def few_distinct(distinct: int, episodes: int) -> str | None:
    """What to tell the user if at least half of some episodes repeat others."""
    if 2 * distinct > episodes:
        return None
    return (
        f"only {distinct:,} of the {episodes:,} episodes {'is' if distinct == 1 else 'are'} "
        "distinct, so the score covers few starts and little luck"
    )
