"""The exceptions that stepwatch raises on purpose."""


class StepwatchError(Exception):
    """Bad input or an unusable environment. The message is one line that names the cause."""


class TrainingStopped(RuntimeError):
    """Raised into the training loop by `on_fault="stop"`, and by `"skip"` when it has to give up."""
