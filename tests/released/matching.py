"""Compare what a release wrote with what is read or printed today."""


def holds(whole, part):
    """Whether `whole` has all of `part`. A table may have gained keys."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part
