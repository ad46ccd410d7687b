"""One training thread's recording: what each event of the loop leaves behind, and the gate that checks it."""
