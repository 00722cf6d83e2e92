"""The launch path: checks a call's arguments, picks a variant, and runs it on a GPU or the CPU."""
