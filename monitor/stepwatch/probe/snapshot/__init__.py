"""Snapshots: a folder of safetensors files and one JSON manifest. Nothing is pickled."""
