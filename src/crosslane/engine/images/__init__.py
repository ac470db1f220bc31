"""Embedding and classifying images. Pillow is imported only once a model needs it."""
