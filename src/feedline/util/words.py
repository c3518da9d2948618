"""Put names and counts into messages and reports."""

from __future__ import annotations


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot start a line or steer the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def printable_lines(message: str) -> str:
    """As `printable`, for a message of several lines that may quote data."""
    return "\n".join(map(printable, message.expandtabs(1).split("\n")))


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def byte_size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.3g} {unit}" if count < 1000 else f"{count:,.0f} {unit}"


def shortened(text: str, most: int = 60) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."
