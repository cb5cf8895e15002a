collect_ignore = ["image"]
