"""One control against one candidate: check, warm up, sample, check again."""
