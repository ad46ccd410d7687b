"""The environment variables in which a forked child cannot differ from its server."""

# Python, the linker or torch reads these once, as it loads.
READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "OMP_", "CUDA_", "PYTORCH_", "TORCH_", "TORCHDYNAMO_")
# The first two are emulated. torchrun sets the last, which is read when a group is made.
EXCEPTIONS = ("PYTHONPATH", "PYTHONUTF8", "TORCH_NCCL_ASYNC_ERROR_HANDLING")
# A sandbox sets this for multiprocessing's resource tracker, which is never forked.
FOR_THE_TRACKER = ("PYTHONWARNINGS", "ignore:resource_tracker:UserWarning")


def read_at_start(environment):
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(READ_AT_START) and name not in EXCEPTIONS and not name.endswith("_DIR")
        if (name, value) != FOR_THE_TRACKER
    }
