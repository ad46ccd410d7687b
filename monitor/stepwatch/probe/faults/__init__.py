"""Decides whether what the probe saw is a fault, or something that the script deals with by itself."""
