"""The reward of the GRPO test."""


def compute_score(solution_str, **row):
    """The share of letters in the response."""
    return sum(map(str.isalpha, solution_str)) / max(len(solution_str), 1)
