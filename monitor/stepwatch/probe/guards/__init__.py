"""Checks on the values that would trip a device-side assert, made before the kernel runs."""
