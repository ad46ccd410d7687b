"""`stepwatch doctor`: tests stepwatch on this machine. Only the script `trainings.py` imports torch."""
