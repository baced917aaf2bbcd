"""Which way of segmenting my images is best, and can I trust it?

The public names are listed in ``__init__.pyi``. Each loads on first use, so importing the package is instant.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
