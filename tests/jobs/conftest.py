import pytest

from crosslane.jobs.reading import ReadOptions, open_source


class Read:
    """A whole file, read."""

    def __init__(self, path, options):
        with open_source(path, options) as source:
            records = list(source.records)
        self.texts = [text for text, _, _ in records]
        self.ids = [id_ for _, id_, _ in records]
        self.places = [place for _, _, place in records]
        self.origin = source.origin
        self.decisions = " ".join(source.origin.decisions)


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")

    def read(name, content, **options):
        path = folder / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Read(path, ReadOptions(**options))

    return read
