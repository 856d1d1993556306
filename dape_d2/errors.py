class DapeError(Exception):
    """A problem that the user can fix. The message names the file or setting and the cause."""
