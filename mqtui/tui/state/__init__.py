"""What the app shows and edits, as plain data."""
