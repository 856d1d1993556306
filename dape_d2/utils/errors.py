"""Problems that users can fix, and their messages."""


class DapeError(Exception):
    """A problem that the user can fix. The message names the file or setting and the cause."""


def explain(error: BaseException) -> str | None:
    """The message for a user, or None if the error is a fault of ours."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename2 or error.filename}: {error.strerror}."
    if isinstance(error, DapeError | OSError):
        return str(error)
    # PyTorch's allocator for the CPU raises a plain RuntimeError.
    exhausted = type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)
    if exhausted or isinstance(error, MemoryError):
        return "Out of memory. Use smaller batches, images or models, or split the input."
    return None
