"""Processes that a test did not start itself, and so cannot reap."""

import psutil


def gone(pid):
    """A zombie counts, since an orphan stays one until init reaps it."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
