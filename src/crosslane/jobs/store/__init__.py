"""The durable store of uploaded files and batches. docs/batches.md describes its format."""

from crosslane.jobs.store.rows import BatchRow, FileRow, Progress, Status
from crosslane.jobs.store.store import Store, StoreError

__all__ = ["BatchRow", "FileRow", "Progress", "Status", "Store", "StoreError"]
