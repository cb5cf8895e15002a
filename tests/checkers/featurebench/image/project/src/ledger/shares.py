"""Dividing a sum."""


def split(cents, people):
    if people < 1:
        raise ValueError("nobody to pay")
    each, left = divmod(cents, people)
    return [each + (place < left) for place in range(people)]
