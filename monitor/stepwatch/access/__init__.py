"""Links to the dashboard, and the signatures that let a browser in."""
