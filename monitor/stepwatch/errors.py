"""The exceptions that stepwatch raises on purpose."""


class StepwatchError(Exception):
    """Bad input or an unusable environment. The message is one line that names the cause."""


class UsageError(StepwatchError):
    """A command line that cannot be understood."""


class TrainingStopped(RuntimeError):
    """Raised into the training loop by `on_fault="stop"`, and by `"skip"` when it has to give up."""


class StoppedOnRequest(TrainingStopped):
    """Someone has used `stepwatch stop`, or the dashboard's button."""

    def __init__(self, message: str = "the run was stopped with `stepwatch stop` or from the dashboard") -> None:
        super().__init__(message)


def suggestion(mistyped: str, names: list[str]) -> str:
    import difflib

    close = difflib.get_close_matches(mistyped, names, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(names)}"
