"""Three detectors on Fashion-MNIST, with a member trained for each transform.

python detectors.py [EVALUATED_IMAGES [TRAINING_IMAGES]]
"""

import sys

import advhub
import fashion
from advhub_plugins.detectors import train_members

TRANSFORMS = [
    "rotate(degrees=90)",
    "shift(right=0.15)",
    "flip(direction=vertical)",
    "bit-depth(bits=2)",
    "median",
    "edges",
    "morphology(operation=dilation)",
    "gaussian-blur",
]
EPS = 0.1
ATTACKS = {
    "FGSM": "fgsm",
    "BIM": "bim",
    "Carlini-Wagner": (
        "foolbox:L2CarliniWagnerAttack(steps=60, binary_search_steps=4, stepsize=0.05, initial_const=0.1)"
    ),
    "DeepFool": "foolbox:L2DeepFoolAttack",
}

count = int(sys.argv[1]) if len(sys.argv) > 1 else 300
training_count = int(sys.argv[2]) if len(sys.argv) > 2 else 30_000
x, y = fashion.load("train")
test_x, test_y = fashion.load("t10k")
model, *members = train_members(
    fashion.network, ["png", *TRANSFORMS], x[:training_count], y[:training_count], epochs=2
)
model = model.bare
benign = test_x[-6 * count :]
data = test_x[:count] * 0.9999, test_y[:count]  # off the 8-bit grid, as in the papers

detectors = {
    "vote": advhub.defend(model, "vote-detector(false_alarms=0.05)", members=members).fit(benign),
    "distance, L2": advhub.defend(model, "distance-detector", members=members).fit(benign),
    "stacked, fitted on FGSM": advhub.defend(model, "stacked-detector", members=members).fit(benign, EPS),
    "stacked, fitted on DeepFool": advhub.defend(
        model, "stacked-detector", members=members, attack=ATTACKS["DeepFool"]
    ).fit(benign, norm="l2"),
}
bounded = {name: ATTACKS.pop(name) for name in ("FGSM", "BIM")}
trials = [{"attacks": bounded, "eps": EPS}, {"attacks": ATTACKS, "norm": "l2"}]
non_adaptive = advhub.transfer(
    {"bare": model} | detectors, data, sources="bare", trials=trials, progress=False
).results
adaptive = advhub.audit(
    detectors, data, eps=EPS, limit=max(count // 6, 8), progress=False
).headline.set_index("target")

print("| Detector | False alarms |", " | ".join(non_adaptive.attack.unique()), "| Adaptive |")
for name, rows in non_adaptive[non_adaptive.target != "bare"].groupby("target", sort=False):
    cells = [f"{row.detection_rate:.0%} / {row.detected_or_correct:.0%}" for row in rows.itertuples()]
    print(
        f"| {name} | {rows.false_alarms.iloc[0]:.1%} |",
        " | ".join(cells),
        f"| {adaptive.detected_or_correct[name]:.0%} |",
    )
