"""From files to samples: readers, the annotation index, decoding, the cache and downloads."""
