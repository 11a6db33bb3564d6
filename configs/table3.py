"""Table 3 of Labeau and Cohen 2019, which is Table 2's grid on WikiText-2: 51 runs.

    pdlm sweep --workdir=runs/table3 --config=wt2 --study=table3

Its report also gives this corpus's half of Table 4, Figure 3, and the appendix's
figures by bucket for sampled objectives.
"""

from pdlm._presets.table2 import get_points

__all__ = ["SOURCE", "get_points"]

SOURCE = "wikitext2"
