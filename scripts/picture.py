"""The README's picture: a task learned from ten rendered rooms, on rooms that it has not seen.

python scripts/picture.py docs/rooms.jpg
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

import unidense_pl
from unidense_pl.data.rooms.raycast import photograph
from unidense_pl.data.rooms.scene import furnish
from unidense_pl.predictor.previews import paint

SHOTS = 10
SHOWN = 2

views = [photograph(furnish(rng), rng, 320) for rng in map(np.random.default_rng, range(SHOTS + SHOWN))]
images = [(255 * view.colour).astype(np.uint8) for view in views]
tasks = {
    "furniture": [(view.classes > 1).astype(np.uint8) for view in views],
    "depth": [np.where(view.classes == 0, np.nan, view.points[..., 2]) for view in views],
    "normals": [np.where(view.classes[..., None] == 0, np.nan, view.normals) for view in views],
}
columns = {"new image": images[SHOTS:]}
for name, labels in tasks.items():
    predictor = unidense_pl.adapt(images=images[:SHOTS], labels=labels[:SHOTS])
    columns[f"predicted {name}"] = [paint(predictor.encoding, predictor.begin(i).decided(), i) for i in images[SHOTS:]]

figure, axes = plt.subplots(1, SHOWN * len(columns), figsize=(14, 2), layout="constrained")
panels = [(title, pictures[row]) for row in range(SHOWN) for title, pictures in columns.items()]
for axis, (title, picture) in zip(axes, panels, strict=True):
    axis.imshow(picture)
    axis.set(title=title, xticks=[], yticks=[])
figure.savefig(sys.argv[1], dpi=90)
