"""From files to samples: formats, the index, splits, decoding, the cache and packs."""
