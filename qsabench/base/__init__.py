"""What every part needs: errors for users, reading and writing files, and what is safe to publish."""
