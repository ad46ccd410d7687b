"""Faults of the process or the machine, which the watchdog finds."""
