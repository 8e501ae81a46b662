"""Look at one model's matches, then score it against others: python compare_models.py SCENE [MODEL ...]

SCENE holds `images/` and a COLMAP model of their true cameras in `truth/`.
"""

import sys
from pathlib import Path

import oma_features as oma
from oma_features import LANet

scene, models = Path(sys.argv[1]), sys.argv[2:] or ["sift", "superpoint", "lanet"]
first, second = sorted((scene / "images").glob("[!.]*"))[:2]

model = LANet()  # Or oma.load(name): every extractor gives the same results in the same pixels.
matches = oma.load("nearest").match(model.extract(first), model.extract(second))
geometry = oma.verify(matches)
print(model, geometry, sep="\n")
oma.plot_matches(first, second, matches, geometry.inliers, path="matches.png")

# Without refinement, which would hide much of the difference between the models.
comparison = oma.compare(oma.evaluate_stereo, scene, models, out="scores", refine=False)
print(comparison.markdown())
