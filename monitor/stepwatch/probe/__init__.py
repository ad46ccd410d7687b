"""The part of stepwatch that lives in the training process. docs/architecture.md follows a batch through it."""
