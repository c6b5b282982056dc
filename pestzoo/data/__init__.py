"""Discovery, decoding, deduplication, splitting and loading of labeled images."""
