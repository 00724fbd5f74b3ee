"""The one error that a faulty checkpoint raises."""


class CheckpointError(ValueError):
    """One line: the file, then what is wrong with it."""

    def __init__(self, file: object, cause: str = "") -> None:
        super().__init__(" ".join(f"{file}: {cause}".splitlines()) if cause else file)
