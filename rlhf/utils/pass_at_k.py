"""pass@K, for the evaluations during training and for the evaluate command."""

import math


def pass_at_k(asked: int, scored: int, right: int) -> dict[int, float]:
    """Estimates one prompt's pass@K without bias (Chen et al. 2021). K is each power of two, and `asked` itself."""
    ks = sorted({asked, *(1 << power for power in range(asked.bit_length()))})
    return {k: 1 - math.comb(scored - right, k) / math.comb(scored, k) for k in ks if k <= scored}
