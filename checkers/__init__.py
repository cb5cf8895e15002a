"""The benchmarks. `__init__.pyi` lists them, and each is imported when it is first named."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
