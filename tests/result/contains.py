"""Comparing a document that was read and written again with its original."""


def assert_contains(found, wanted):
    """Later versions may add keys, and must keep every value."""
    if isinstance(wanted, dict):
        for key, value in wanted.items():
            assert_contains(found[key], value)
    elif isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_contains(*pair)
    else:
        assert found == wanted
