"""Takes in envelopes, from the API or the spool, and runs the trend rules on them."""
