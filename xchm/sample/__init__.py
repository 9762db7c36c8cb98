"""Simulated scenes, for trying and testing xchm. No figure from them is about real forest."""

from xchm.sample.catalogue import write_items
from xchm.sample.grassland import meadow
from xchm.sample.scene import forest

__all__ = ["forest", "meadow", "write_items"]
