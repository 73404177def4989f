"""Is the candidate faster than the control, and does it compute the same?"""
