"""The contents of a saved file."""

from jaxcal.storage.archive import read_from


def read_archive(path):
    with open(path, "rb") as file:
        return read_from(file, path)
