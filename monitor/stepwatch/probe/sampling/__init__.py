"""Measurements that are too costly for every step."""
