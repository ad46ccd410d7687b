"""Makes the finding for each kind of fault."""
