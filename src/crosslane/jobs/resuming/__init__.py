"""Lets a stopped job go on. docs/files.md describes what is stored."""

from crosslane.jobs.resuming.changes import Options, describe
from crosslane.jobs.resuming.journal import Journal, open_journal

__all__ = ["Journal", "Options", "describe", "open_journal"]
