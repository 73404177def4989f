"""One table model, rendered for the terminal and as Markdown, CSV, HTML, JUnit and action JSON."""
