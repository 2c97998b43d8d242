"""Formatting of numbers, durations and settings for people to read."""

from typing import Any

from surestep.errors import printable


def figure(value: float) -> str:
    """Format a number to four significant digits, or from 1,000 up as a whole number."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def clock(seconds: float) -> str:
    """Format a duration as M:SS, or from one hour up as H:MM:SS."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def as_text(value: Any) -> str:
    """Format a setting's value as it is typed on the command line, such as 64,64 or true."""
    if isinstance(value, list | tuple):
        return ",".join(map(as_text, value))
    return str(value).lower() if isinstance(value, bool) else printable(value)
