"""The separate process that stores what probes send, watches its trends and sends alerts."""
