"""Exceptions whose message states a cause and a fix, and is shown to the user verbatim."""

import errno


class UserError(Exception):
    """An error that the user can fix, reported without a traceback."""


class DatasetError(UserError):
    """The dataset cannot be opened, or lacks the requested data."""


class SensorFileError(UserError):
    """One sensor file is corrupt. Processing of the other files continues."""


class MissingSensorFileError(SensorFileError):
    """One sensor file is absent, as is normal in a partial download."""


class DiskFullError(UserError):
    """A write failed for lack of disk space, and can be retried."""


class ProjectError(UserError):
    """The project directory cannot be read or written."""


class ModelError(UserError):
    """Model loading or inference failed."""


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` reports a full disk or an exceeded quota.

    Native libraries set no `errno`, so the message is also checked.
    """
    return (
        isinstance(error, DiskFullError)
        or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        or any(phrase in str(error).lower() for phrase in ("no space left on device", "quota exceeded"))
    )
