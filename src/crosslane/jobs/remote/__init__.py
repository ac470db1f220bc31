"""Has a running `crosslane serve` do a job's embedding, as offline work."""
