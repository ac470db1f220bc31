"""Helper processes, which do bulk work's Python under a GIL of their own."""

from crosslane.helpers.pool import HelperError, Helpers
from crosslane.helpers.shared import Shared

__all__ = ["HelperError", "Helpers", "Shared"]
