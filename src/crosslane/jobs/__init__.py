"""Bulk work: a file of texts in, a file of results out, in bounded memory."""
