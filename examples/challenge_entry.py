"""Score a preset on the training data, then write and check an entry: python challenge_entry.py DATA [YEAR [PRESET]]

DATA is the folder of a Kaggle Image Matching Challenge. Nothing is downloaded.
"""

import sys

import oma_features as oma

data = sys.argv[1]
challenge = f"kaggle{sys.argv[2] if sys.argv[2:] else 2025}"
preset = sys.argv[3] if sys.argv[3:] else "balanced"

oma.submit(challenge, data, "train.csv", split="train", preset=preset, time_budget_s=3600)
print(f"The score on the training data is {oma.evaluate_kaggle('train.csv', data)['score']:.3f}")

summary = oma.submit(challenge, data, "submission.csv", preset=preset, time_budget_s=7 * 3600)
if problems := oma.validate("submission.csv", data):
    sys.exit("\n".join(problems))
print(f"submission.csv is valid, and answers {summary['answered']} of {summary['rows']} rows")
