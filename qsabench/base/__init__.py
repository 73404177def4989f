"""What every part needs: the error that users see, reading text and JSON, and removing private paths."""
