"""The database: its format, its queries and its upkeep."""
