"""What the ranks of one job do together. docs/distributed.md gives the protocol and its limits."""
