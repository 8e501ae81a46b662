"""Models with random weights, for checkpoints whose files need a download."""

import torch
from torch.nn import functional as F

from oma_features.zoo.registry import find_checkpoint, model_class


@torch.no_grad()
def with_random_weights(name):
    """An untrained model that still finds keypoints and matches."""
    torch.manual_seed(0)
    cls = model_class(name.partition(".")[0])
    options = {} if cls.kind == "extractor" else {"threshold": 0}
    model = cls(pretrained=False, **find_checkpoint(name).config, **options).eval()
    # Left as they are initialised, a deep network's activations die out or explode.
    hooks = [part.register_forward_hook(standardise) for part in model.modules() if isinstance(part, torch.nn.Conv2d)]
    images = F.interpolate(torch.rand(2, 3, 16, 16), scale_factor=4, mode="bilinear")
    if cls.kind == "extractor":
        model(images)
    elif cls.kind == "image matcher":
        model.match(*images)
    if cls.family == "dedode":  # Its softmax over the whole image would leave one keypoint, perhaps in the padding.
        for layer in model.net.detector.decoder.layers.values():
            for parameter in layer.out_conv.parameters():
                parameter *= 0.1
    for hook in hooks:
        hook.remove()
    return model


def standardise(conv, _, output):
    """Change a convolution so that this output has a deviation of 1 and, if it has a bias, channels of mean 0."""
    if conv.bias is not None:
        mean = output.mean((0, 2, 3))
        conv.bias -= mean
        output = output - mean[:, None, None]
    for parameter in conv.parameters():
        parameter /= output.std()
    return output / output.std()
