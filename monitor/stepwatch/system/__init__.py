"""What the operating system and a launcher tell a process."""
