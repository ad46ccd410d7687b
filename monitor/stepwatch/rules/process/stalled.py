"""The training loop hangs: it has made no progress for ten times its longest earlier pause, and at least a minute.
A breakpoint, Ctrl-Z and work outside the loop do not count. It resolves when the run goes on."""

from stepwatch.rules import Rule

RULE = Rule(
    "stalled",
    "fault",
    "read the stack traces to see what the training thread is waiting for",
    seen_from_outside=True,
    halts="stalled",
)

LOADER = "a loader's worker does not answer: run with num_workers=0 to see where, and try these samples alone"
RANKS = "make every rank take the same number of steps and call the same collectives, also when it skips a batch"
NETWORK = "check the network between the ranks; NCCL_DEBUG=INFO and TORCH_DISTRIBUTED_DEBUG=DETAIL say more"
