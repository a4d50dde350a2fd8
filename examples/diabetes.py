"""The files of `make demo`: scikit-learn's diabetes table (Efron et al. 2004), less ten rows."""

import sys
from pathlib import Path

import pandas as pd

folder = Path(sys.argv[1])
if "--show" in sys.argv:
    predictions = pd.read_csv(folder / "predictions.csv").filter(like="progression")
    print("\nTen new patients, with 90% intervals:\n")
    print(predictions.rename(columns=lambda c: c.removeprefix("progression_")).round(2).to_string())
else:
    from sklearn.datasets import load_diabetes

    table = load_diabetes(as_frame=True, scaled=False).frame
    table = table.rename(columns={"target": "progression"})
    table[:-10].to_csv(folder / "patients.csv", index=False)
    table[-10:].to_csv(folder / "new_patients.csv", index=False)
