"""Is this prompt better, and which of its parts earn their tokens?"""

from typing import TYPE_CHECKING

from cuecard.core.lazy import lazy_names

if TYPE_CHECKING:
    from cuecard.evals.comparing import compare
    from cuecard.evals.comparison import Comparison
    from cuecard.evals.job import BudgetError, Settings
    from cuecard.evals.proposal import Trimmed
    from cuecard.evals.trimming import trim

__all__ = ["BudgetError", "Comparison", "Settings", "Trimmed", "compare", "trim"]
if not TYPE_CHECKING:
    __getattr__ = lazy_names(
        __name__,
        {
            "comparing": "compare",
            "comparison": "Comparison",
            "job": "BudgetError Settings",
            "proposal": "Trimmed",
            "trimming": "trim",
        },
    )
