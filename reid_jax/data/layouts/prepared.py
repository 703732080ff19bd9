def read(path):
    return None
