"""crosslane against its peers, on the same inputs. Start with `python -m benchmarks --help`."""


class BenchmarkError(Exception):
    """Something could not be measured. The message says why."""


def explain(error: BaseException) -> str:
    """An error in one line, to stand in a table in place of a figure."""
    message = " ".join(str(error).split())[:300]
    return message if isinstance(error, BenchmarkError) else f"{type(error).__name__}: {message}"
