"""Weakly supervised referring expression comprehension. docs/python.md describes this API.

Each name is imported on first use, so that `svcr --help` doesn't import torch.
"""

from lazy_loader import attach_stub

__version__ = "0.3.0.dev0"  # not read from package metadata, which an uninstalled source tree lacks
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
