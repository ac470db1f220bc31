"""Prints the real image models' accuracy, in each precision of a device: the cpu, unless named."""

import sys

import crosslane
from crosslane.backends import list_devices
from tests.tiny_checkpoints import cosines
from tests.tiny_vision import REAL, expected, photographs, table


def main(name="cpu"):
    images = photographs(16)
    device = next(device for device in list_devices() if device.name.startswith(name))
    for checkpoint in REAL:
        vectors, probabilities = expected(checkpoint, images)
        for precision in device.precisions:
            with crosslane.load(checkpoint, name, precision) as model:
                found = cosines(model.embed(images), vectors)
                line = f"{checkpoint} in {precision}: cosine {found.min():.6f} ({found.mean():.6f})"
                if model.labels:
                    found = table(model.classify(images))
                    same = (found.argmax(1) == probabilities.argmax(1)).sum()
                    line += f", error {abs(found - probabilities).max():.6f}, same top class {same}"
            print(line, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
