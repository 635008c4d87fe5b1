"""Names come from files that anyone may have written, so a terminal must not obey them."""


def plain(text: object) -> str:
    """One line, with control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def plain_lines(text: object) -> str:
    return "\n".join(map(plain, str(text).split("\n")))
