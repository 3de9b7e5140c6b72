"""Writes the rows of the worked example in docs/compare.md, from CLINC150's data_full.json.

CLINC150 is by Larson et al. (2019), under CC BY 3.0: https://github.com/clinc/oos-eval

    python rows.py PATH/data_full.json
"""

import csv
import json
import sys
from pathlib import Path

INTENTS = {"balance", "transfer", "weather", "translate", "recipe", "alarm"}

data = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
for split, each in (("test", 30), ("val", 5)):
    with open(f"{split}.csv", "w", encoding="utf-8", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["text", "intent"])
        for intent in sorted(INTENTS):
            rows.writerows([row for row in data[split] if row[1] == intent][:each])
