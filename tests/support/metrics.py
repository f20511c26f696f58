"""Reading a scrape with Prometheus's own parser."""

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, text):
        self.text = text if isinstance(text, str) else text.decode()
        self.samples = [
            each for family in text_string_to_metric_families(self.text) for each in family.samples
        ]

    def __call__(self, name, **labels):
        """The sum of the series with this name and these labels, of which there must be some."""
        found = [
            each.value for each in self.samples if each.name == name and labels.items() <= each.labels.items()
        ]
        assert found, (name, labels)
        return sum(found)
