"""Serving a model that generates text: from a parsed request to its pieces, and their reply."""
