"""The ``segjury`` command: argument parsing and printing only.

A command's module is imported when that command is invoked. It imports numpy and the rest of the package
inside its functions, so that ``--help`` stays fast.
"""

from .app import main

__all__ = ["main"]
