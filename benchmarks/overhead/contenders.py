"""What stepwatch is measured against. Each sets itself up, and may return a function to call before each update."""

import itertools

import torch


def bare(model, folder):
    return None


def floor(model, folder):
    """The least that checking every step can cost: gradient norms, input range, label counts, random state."""
    parameters = list(model.parameters())

    def check(x, y, loss):
        torch.get_rng_state()
        norms = torch.stack(torch._foreach_norm([parameter.grad for parameter in parameters]))
        bounds, counts = torch.stack(torch.aminmax(x)).float(), torch.bincount(y, minlength=10).float()
        torch.cat([loss.detach().reshape(1), norms, bounds, counts]).tolist()

    return check


def detect_anomaly(model, folder):
    torch.autograd.set_detect_anomaly(True)


def underflow_overflow(model, folder):
    from transformers.debug_utils import DebugUnderflowOverflow

    DebugUnderflowOverflow(model)


def wandb_watch(model, folder):
    import wandb

    settings = wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True)
    run = wandb.init(mode="offline", dir=folder, settings=settings)
    run.watch(model, log_freq=1)
    return lambda x, y, loss: run.log({"loss": loss.item()})


def tensorboard(model, folder):
    from torch.utils.tensorboard import SummaryWriter

    writer, steps = SummaryWriter(folder), itertools.count()

    def write(x, y, loss):
        step = next(steps)
        for name, parameter in model.named_parameters():
            writer.add_histogram(name, parameter.grad, step)

    return write


OURS = {"bare": bare, "bare again": bare, "floor": floor, "stepwatch": bare}
"""stepwatch needs no set-up: its process is started by `stepwatch run`."""
PEERS = {
    "detect_anomaly": detect_anomaly,
    "DebugUnderflowOverflow": underflow_overflow,
    "wandb.watch": wandb_watch,
    "TensorBoard": tensorboard,
}
