"""PaddleFleet's kernels, of which PaddleFormers' models of experts ask one thing as they are imported."""


def is_deep_ep_available():
    return False
