"""Text from users, models and servers, made fit for where it is going."""

_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def encodable(text: str) -> str:
    """Without halves of characters (lone surrogates), which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def as_cell(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    is_formula = isinstance(value, str) and (
        value.startswith(("\t", "\r")) or value.lstrip().startswith(_FORMULA_STARTS)
    )
    return f"'{value}" if is_formula else value
