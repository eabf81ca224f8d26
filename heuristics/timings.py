"""A table of measured times, in memory."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kernelpick.variants.workload import Workload


@dataclass(frozen=True, eq=False)
class Timings:
    """Times of variants on problems. Rows may repeat a pair, and most pairs may be missing.

    Expressions read a column of `problems` as `problem.<name>`, of `variants` as `kernel.<name>`, and of
    `facts` as `compiled.<name>`. An engine's sweep names each variant's template in the column `template`.
    """

    problems: pd.DataFrame  # a row for each distinct problem
    variants: pd.DataFrame  # a row for each distinct variant
    facts: pd.DataFrame  # what the compiler made of each variant; it may have no columns, or gaps
    problem: NDArray[np.intp]  # for each measurement, its row of `problems`
    variant: NDArray[np.intp]  # and of `variants`
    time: NDArray[np.float64]  # finite and positive, in any one unit
    rejected: frozenset[int] = frozenset()  # rows of `variants` that gave a wrong result somewhere
    workload: Workload = ()  # empty for a bare table
