"""A dim that an input's values decide can be a formula of thousands of characters."""

_LONGEST_DIM = 60


def abridged(text: str) -> str:
    """The text, with "?" for each dim that is too long to read, in shapes such as [n, 6]."""
    pieces, start, depth = [], 0, 0
    for at, character in enumerate(text):
        if (depth == 0 and character == "[") or (depth == 1 and character in ",]"):
            piece = text[start:at]
            too_long = depth == 1 and (len(piece) > _LONGEST_DIM or "(#" in piece)  # or a digest
            if too_long:
                piece = " ?" if piece.startswith(" ") else "?"
            pieces += [piece, character]
            start = at + 1
        if depth or character == "[":
            depth += (character in "[(") - (character in "])")
    return "".join([*pieces, text[start:]])
