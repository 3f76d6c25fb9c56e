"""Other people's text, made safe to show in a terminal or a message."""


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a terminal shows it and obeys none of it."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def without_surrogates(text: str) -> str:
    """Escape the bytes of a name that are not UTF-8. Strict parsers refuse the surrogates that stand for them."""
    return text if text.isascii() else text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def quoted(value: object) -> str:
    """`value` made short and safe to print in a message."""
    try:
        shown = repr(value)
    except ValueError:  # an int with thousands of digits
        return "a huge number"
    return shown if len(shown) <= 60 else f"{shown[:50]}...{shown[-7:]}"
