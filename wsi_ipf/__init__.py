"""Whole-slide pathology with GAN augmentation. Each command is one of the functions that __init__.pyi lists."""

import lazy_loader

# Loaded on first use, so that the commands that need no torch never wait for it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
