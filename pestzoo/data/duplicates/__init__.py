"""Near-duplicate detection: fingerprints, neighbor search, alignment and clustering."""
