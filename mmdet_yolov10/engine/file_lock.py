"""An exclusive lock that the operating system releases when its process dies."""

import sys
from typing import IO


def try_lock(file: IO) -> bool:
    """Lock the writable `file` until it is closed; return False if another process holds it."""
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(0)  # the locked range starts at the file position, and may pass the end
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # lockf, unlike flock, is not inherited by loader workers, which outlive a killed run.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other error means that the file system has no locks
        return not isinstance(error, BlockingIOError | PermissionError)
    return True
