"""When watching begins and ends in a process, and which run it belongs to."""
