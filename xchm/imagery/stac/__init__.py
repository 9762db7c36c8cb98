"""Search a STAC catalogue, and open its items as a lazy cube."""
