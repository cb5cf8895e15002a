def short(response):
    return len(response) < 30
