"""Leaves a trace on disk, from which the watchdog tells a stall or a death."""
