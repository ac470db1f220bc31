"""OpenAI's Files and Batches APIs. docs/batches.md is their manual."""
