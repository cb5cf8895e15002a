def parse(text):
    whole, _, fraction = text.partition(".")
    return int(whole) * 100 + int(fraction.ljust(2, "0"))


def show(cents):
    return f"{cents // 100}.{cents % 100:02}"
