"""One table model (`model`), built by the `of_*` modules and rendered in each of the `formats`."""
