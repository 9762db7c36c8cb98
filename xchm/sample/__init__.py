"""Simulated scenes, for trying xchm and for testing it. No figure from them is about real forest."""

from xchm.sample.catalogue import write_items
from xchm.sample.scene import forest

__all__ = ["forest", "write_items"]
