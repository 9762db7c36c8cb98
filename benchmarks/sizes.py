"""With ``XCHM_BENCHMARK_TINY=1``, each benchmark runs at a size that only shows that it works."""

import os

TINY = os.environ.get("XCHM_BENCHMARK_TINY") == "1"


def sized(full, tiny):
    return tiny if TINY else full


# Keywords that make a fit short.
SHORT_FIT = sized({}, {"members": 1, "max_steps": 2})
