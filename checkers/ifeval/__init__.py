"""IFEval as a library. `grade` judges one response; the rest is the `ifeval` package's interface.

The names in `__init__.pyi` are public, and each is imported when it is first used.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
