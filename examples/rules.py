"""A function for `engine run check`. Its parameters are filled by name, from each row."""


def short(response: str, limit: int) -> bool:
    return len(response) <= limit
