"""What the tests of a served generator share."""

from prometheus_client.parser import text_string_to_metric_families

DEVICE = "reference"
LONG_CONTEXT = 30_000
# Rewarded for repeating itself, it never gets to a stop token.
ENDLESS = {"prompt": "the", "max_tokens": LONG_CONTEXT, "temperature": 0, "frequency_penalty": -2}


def metric(server, name, **labels):
    """The sum of the series that have these labels."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"crosslane_{name}" and labels.items() <= sample.labels.items()
    )
