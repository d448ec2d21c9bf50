"""Calls with wrong indices and lengths, and NumPy models of their results."""

from tests.fuzzing import attention, packing, ranking, selection, tokens

CASES = attention.CASES | packing.CASES | ranking.CASES | selection.CASES | tokens.CASES
