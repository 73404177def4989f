"""What every part needs: the error that users see, text files, and keeping results fit to publish."""
